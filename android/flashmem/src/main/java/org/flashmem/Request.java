package org.flashmem;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.function.LongConsumer;

/**
 * The inputs and outputs of one of a model's entries, which can be run any number of times.
 *
 * <p>A successful run allocates nothing on the Java heap. A request has one run at a time; make
 * several to overlap them. Its methods are safe from any thread. Its tensors are the caller's
 * arrays, and so are outside the engine's budget. They have room for the largest sizes that the
 * package takes, and {@link Tensor#setSize} chooses those of a run.
 */
public final class Request implements AutoCloseable {
  /** Hears of the end of a submitted run. */
  public interface Listener {
    /**
     * Called on a thread that all requests share, so it should not block. It may submit again;
     * if another thread has closed the request by then, that failure ends the listener quietly.
     *
     * @param failure null if the outputs are ready
     */
    void onFinished(Request request, FlashMemException failure);
  }

  private enum State {
    IDLE,
    /** Some thread is inside {@link #run} or {@link #await}. */
    ATTENDED,
    SUBMITTED,
    /** Submitted with a listener. */
    LISTENED
  }

  /** The thread behind every listener, which starts with the first. */
  private static final class Dispatcher {
    static final Thread THREAD = new Thread(Dispatcher::dispatch, "flashmem-listeners");

    static {
      THREAD.setDaemon(true);
      THREAD.start();
    }

    static void requireStarted() {}

    private static void dispatch() {
      while (true) {
        try {
          nextFinished().deliver();
        } catch (Throwable thrown) {
          THREAD.getUncaughtExceptionHandler().uncaughtException(THREAD, thrown);
        }
      }
    }
  }

  // These two are reachable for as long as the request is, which keeps their handles valid.
  private final Model model;
  private final ByteBuffer memory;
  private final long handle;
  private final int entry;
  private final List<Tensor> inputs = new ArrayList<>();
  private final List<Tensor> outputs = new ArrayList<>();
  private final List<Tensor> inputsView = Collections.unmodifiableList(inputs);
  private final List<Tensor> outputsView = Collections.unmodifiableList(outputs);

  private final Object lock = new Object(); // Guards the fields below.
  private State state = State.IDLE;
  private Listener listener;
  private long priority;
  private boolean cancelled;
  private boolean closed;

  Request(Model model, int entry) {
    this.model = model;
    this.entry = entry;
    long created = create(model.handle, entry);
    handle = created;
    memory = wrap(created);
    // Every tensor's buffer refers to `memory`, so none can outlive what it points to.
    Reaper.watch(memory, () -> release(created));
    describe(created);
  }

  public Model getModel() {
    return model;
  }

  public List<Tensor> getInputs() {
    return inputsView;
  }

  public List<Tensor> getOutputs() {
    return outputsView;
  }

  public Tensor input(String name) {
    return find("input", inputs, name);
  }

  public Tensor output(String name) {
    return find("output", outputs, name);
  }

  public long getPriority() {
    synchronized (lock) {
      return priority;
    }
  }

  /** From the next run on, a higher priority overtakes the engine's other runs. */
  public void setPriority(long priority) {
    synchronized (lock) {
      this.priority = priority;
      setPriority(handle, priority);
    }
  }

  /** Runs on this thread, and returns when the outputs are ready. */
  public void run() {
    attend();
    try {
      run(handle);
    } finally {
      becomeIdle();
    }
  }

  /** Lets a conversation run it, if it is that entry of that model. */
  void lend(Model owner, String name, LongConsumer runner) {
    if (owner != model || entry != model.findEntry(name)) {
      throw new IllegalArgumentException(
          "this request is for something else; give the model's newRequest(\"" + name + "\")");
    }
    attend();
    try {
      runner.accept(handle);
    } finally {
      becomeIdle();
    }
  }

  /** Queues a run and returns. {@link #await} must follow before the next. */
  public void submit() {
    synchronized (lock) {
      prepare();
      submit(handle, false);
      state = State.SUBMITTED;
    }
  }

  /** Queues a run and returns. The listener is called once, unless this throws. */
  public void submit(Listener listener) {
    if (listener == null) {
      throw new NullPointerException("listener");
    }
    Dispatcher.requireStarted();
    synchronized (lock) {
      prepare();
      submit(handle, true);
      this.listener = listener;
      state = State.LISTENED;
    }
  }

  /** False while a run is queued or running. */
  public boolean isDone() {
    synchronized (lock) {
      return state == State.IDLE || (state == State.SUBMITTED && hasEnded(handle));
    }
  }

  /** Waits for the run that {@link #submit()} queued, and throws its failure. */
  public void await() {
    synchronized (lock) {
      if (state != State.SUBMITTED) {
        throw new IllegalStateException("await must follow submit(), once, and without a listener");
      }
      state = State.ATTENDED;
    }
    try {
      await(handle);
    } finally {
      becomeIdle();
    }
  }

  /** Makes the current run, if any, fail as cancelled, unless it ends first. Does not wait. */
  public void cancel() {
    synchronized (lock) {
      if (state != State.IDLE) {
        cancelled = true;
        setCancelled(handle, true);
      }
    }
  }

  /** Cancels the current run, waits for it to stop, and gives the tensors' memory back. */
  @Override
  public void close() {
    boolean interrupted = false;
    synchronized (lock) {
      closed = true;
      cancel();
      while (state == State.ATTENDED) {
        try {
          lock.wait();
        } catch (InterruptedException e) {
          interrupted = true;
        }
      }
      discard(handle);
    }
    if (interrupted) {
      Thread.currentThread().interrupt();
    }
  }

  private void prepare() {
    if (closed) {
      throw closedFailure();
    }
    if (state != State.IDLE) {
      throw new IllegalStateException(
          "the request's last run has not been waited for; wait, or make another request");
    }
    if (cancelled) {
      cancelled = false;
      setCancelled(handle, false);
    }
  }

  private void attend() {
    synchronized (lock) {
      prepare();
      state = State.ATTENDED;
    }
  }

  private void becomeIdle() {
    synchronized (lock) {
      state = State.IDLE;
      lock.notifyAll();
    }
  }

  private void deliver() {
    FlashMemException failure = null;
    Listener waiting;
    synchronized (lock) {
      try {
        await(handle);
      } catch (FlashMemException e) {
        failure = e;
      }
      waiting = listener;
      listener = null;
      state = State.IDLE;
    }
    try {
      waiting.onFinished(this, failure);
    } catch (FlashMemException e) {
      if (e.getStatus() != FlashMemException.Status.CLOSED) {
        throw e;
      }
    }
  }

  private static FlashMemException closedFailure() {
    return new FlashMemException(
        FlashMemException.Status.CLOSED, "the request is closed; make a new one");
  }

  private static Tensor find(String side, List<Tensor> tensors, String name) {
    for (int i = 0; i < tensors.size(); i++) { // An iterator would be garbage.
      if (tensors.get(i).getName().equals(name)) {
        return tensors.get(i);
      }
    }
    throw new IllegalArgumentException(
        "there is no " + side + " '" + name + "'; choose from " + tensors);
  }

  /** Called from {@link #describe}. */
  private void addTensor(
      boolean isInput,
      byte[] name,
      byte[] dtype,
      long[] minShape,
      long[] maxShape,
      int shapeOffset,
      int offset,
      int sizeBytes) {
    (isInput ? inputs : outputs)
        .add(
            new Tensor(
                new String(name, UTF_8),
                new String(dtype, UTF_8),
                isInput,
                minShape,
                maxShape,
                part(shapeOffset, Long.BYTES * maxShape.length),
                part(offset, sizeBytes)));
  }

  private ByteBuffer part(int offset, int sizeBytes) {
    ByteBuffer part = memory.duplicate();
    ((Buffer) part).position(offset).limit(offset + sizeBytes);
    ByteBuffer slice = part.slice();
    // Before API 27 a slice does not keep its buffer reachable.
    Reaper.watch(slice, memory::capacity);
    return slice;
  }

  private static native void release(long handle);

  /** Waits for a run that was submitted with a listener to end. */
  private static native Request nextFinished();

  private native long create(long model, int entry);

  /** Releases the handle if it fails. */
  private native ByteBuffer wrap(long handle);

  private native void describe(long handle);

  private native void setPriority(long handle, long priority);

  private native void setCancelled(long handle, boolean cancelled);

  private native void run(long handle);

  private native void submit(long handle, boolean listened);

  private native boolean hasEnded(long handle);

  private native void await(long handle);

  /** Waits for a submitted run, and makes {@link #await} fail from then on. */
  private native void discard(long handle);
}
