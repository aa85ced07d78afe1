package org.flashmem;

import java.nio.ByteBuffer;
import java.util.concurrent.atomic.AtomicLong;

/** A package that is loaded in an {@link Engine}. Safe from any thread. */
public final class Model implements AutoCloseable {
  final long handle;
  private final AtomicLong text = new AtomicLong(); // 0 until it is opened, which locks this field.

  /** {@code memory} holds the package, or is null. */
  Model(long handle, ByteBuffer memory) {
    this.handle = handle;
    AtomicLong opened = text;
    Reaper.watch(this, () -> release(handle, opened.get(), memory));
  }

  /** Memory for the inputs and outputs of the first entry. Make it once, and run it many times. */
  public Request newRequest() {
    return newRequest(0);
  }

  /** The same for the first entry that has this name. */
  public Request newRequest(String entry) {
    return newRequest(findEntry(entry));
  }

  int findEntry(String name) {
    return findEntry(handle, Engine.encode(name));
  }

  /** The same for an entry's index, in the order of {@code flashmem inspect}. */
  public Request newRequest(int entry) {
    if (entry < 0) {
      throw new IllegalArgumentException("there is no entry " + entry + "; they count from 0");
    }
    return new Request(this, entry);
  }

  /** Of a language model. The first call reads its tables, so keep it off the main thread. */
  public Tokenizer getTokenizer() {
    synchronized (text) {
      if (text.get() == 0) {
        text.set(openText(handle));
      }
      return new Tokenizer(this, text.get());
    }
  }

  /** An empty conversation with a language model. The smallest budget has room for one. */
  public Conversation newConversation() {
    return newConversation(new Conversation.Options());
  }

  public Conversation newConversation(Conversation.Options options) {
    return new Conversation(getTokenizer(), options);
  }

  /** The smallest budget of an engine with this model alone. */
  public long getMinBudgetBytes() {
    return minBudgetBytes(handle);
  }

  /** Starts reading the pages that the next run needs first, and returns. */
  public void prefetch() {
    prefetch(handle);
  }

  /** Zeroes the state that requests keep on the device. No conversation is touched. */
  public void resetState() {
    resetState(handle);
  }

  /** Frees the model's device memory and file. Its unfinished runs fail. */
  @Override
  public void close() {
    close(handle);
  }

  /** {@code memory} is passed so that it outlives the model. */
  private static native void release(long handle, long text, ByteBuffer memory);

  private native long openText(long handle);

  private native int findEntry(long handle, byte[] name);

  private native long minBudgetBytes(long handle);

  private native void prefetch(long handle);

  private native void resetState(long handle);

  private native void close(long handle);
}
