package org.flashmem;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.nio.ByteBuffer;

/** One device and one hard memory budget, shared by any number of models. Safe from any thread. */
public final class Engine implements AutoCloseable {
  static {
    System.loadLibrary("flashmem_jni");
  }

  /** The values of {@code flashmem_device_type}. */
  public enum Device {
    /** The first GPU, else the first device. */
    ANY,
    GPU,
    CPU
  }

  /** The values of {@code flashmem_upload_route}. Every route gives the same answer. */
  public enum UploadRoute {
    AUTO,
    COPY,
    MAPPED
  }

  /** The values of {@code flashmem_api}. */
  public enum Api {
    /** OpenCL, unless that has no device, or cannot run an empty engine's package. */
    AUTO,
    OPENCL,
    VULKAN
  }

  /** An engine's options. Zero is the default of each number. */
  public static final class Builder {
    private long budgetBytes;
    private Device device = Device.ANY;
    private UploadRoute uploadRoute = UploadRoute.AUTO;
    private Api api = Api.AUTO;
    private boolean startEarly;
    private boolean lowPriority;
    private int maxQueuedLaunches;
    private long maxQueuedFlops;
    private byte[] cacheDir;

    /** The peak of host and device memory together. By default there is no limit. */
    public Builder budgetBytes(long bytes) {
      budgetBytes = natural("the budget", bytes);
      return this;
    }

    public Builder device(Device device) {
      this.device = device;
      return this;
    }

    public Builder uploadRoute(UploadRoute route) {
      uploadRoute = route;
      return this;
    }

    public Builder api(Api api) {
      this.api = api;
      return this;
    }

    /**
     * A load that compiles then returns with its first kernel, and a run waits for each later one
     * as it gets there. A kernel that the driver rejects fails the runs and not the load.
     */
    public Builder startEarly(boolean early) {
      startEarly = early;
      return this;
    }

    /** Asks the driver to put other work, such as the UI's, first. Not every driver can. */
    public Builder lowPriority(boolean low) {
      lowPriority = low;
      return this;
    }

    /** Lower this and {@link #maxQueuedFlops} to leave the GPU to the UI more often. */
    public Builder maxQueuedLaunches(int launches) {
      maxQueuedLaunches = (int) natural("maxQueuedLaunches", launches);
      return this;
    }

    public Builder maxQueuedFlops(long flops) {
      maxQueuedFlops = natural("maxQueuedFlops", flops);
      return this;
    }

    /** Where compiled kernels are kept. On Android, give the context's code cache folder. */
    public Builder cacheDir(File folder) {
      cacheDir = encode(folder.getPath());
      return this;
    }

    public Engine build() {
      return new Engine(
          create(
              budgetBytes,
              device.ordinal(),
              uploadRoute.ordinal(),
              maxQueuedLaunches,
              maxQueuedFlops,
              cacheDir,
              api.ordinal(),
              startEarly,
              lowPriority));
    }
  }

  private final long handle;

  private Engine(long handle) {
    this.handle = handle;
    Reaper.watch(this, () -> release(handle));
  }

  /** Loading compiles kernels unless they are cached, so keep it off the main thread. */
  public Model load(File file) {
    return new Model(loadFile(handle, encode(file.getPath()), -1, 0, 0), null);
  }

  /**
   * Loads the package at any offset in a file; a length of 0 means the rest of it. The caller may
   * close the descriptor afterwards. {@link Assets#load} does this for an asset.
   */
  public Model load(int descriptor, long offset, long length) {
    natural("an offset", offset);
    natural("a length", length);
    return new Model(loadFile(handle, null, descriptor, offset, length), null);
  }

  /** Streams from the remaining bytes of a direct buffer, which must not change afterwards. */
  public Model load(ByteBuffer memory) {
    if (!memory.isDirect()) {
      throw new IllegalArgumentException("a package in memory must be in a direct buffer");
    }
    // Before API 27 a slice does not keep its buffer reachable.
    return new Model(loadMemory(handle, memory.slice()), memory);
  }

  public String getDeviceName() {
    return new String(deviceName(handle), UTF_8);
  }

  /** The one in use, which a load may have changed. */
  public Api getApi() {
    return Api.values()[(int) api(handle)];
  }

  /** Why {@link Api#AUTO} did not take the other API, if it tried that, and otherwise "". */
  public String getApiReason() {
    return new String(apiReason(handle), UTF_8);
  }

  /** 0 for no limit. */
  public long getBudgetBytes() {
    return budgetBytes(handle);
  }

  /** Returns once the engine is within the new budget. Runs continue. */
  public void setBudgetBytes(long bytes) {
    setBudget(handle, natural("the budget", bytes));
  }

  public long getUsedBytes() {
    return usedBytes(handle);
  }

  public long getPeakBytes() {
    return peakBytes(handle);
  }

  /** Frees all that runs can make again. The budget stays, and runs continue. */
  public void trim() {
    trim(handle);
  }

  /** Declares that these models run in this order, over and over, so that each reads ahead. */
  public void setPipeline(Model... models) {
    Model[] kept = models.clone();
    long[] handles = new long[kept.length];
    for (int i = 0; i < kept.length; i++) {
      handles[i] = kept[i].handle;
    }
    setPipeline(handle, handles, kept);
  }

  /** Closes every model, and frees the threads and the device. Unfinished runs fail. */
  @Override
  public void close() {
    close(handle);
  }

  private static long natural(String what, long value) {
    if (value < 0) {
      throw new IllegalArgumentException(what + " cannot be " + value + "; give 0 or more");
    }
    return value;
  }

  /** JNI's own strings are not UTF-8 beyond the basic plane, so text crosses as bytes. */
  static byte[] encode(String text) {
    if (text.indexOf('\0') >= 0) {
      throw new IllegalArgumentException("a path or name cannot hold a NUL character");
    }
    return text.getBytes(UTF_8);
  }

  private static native long create(
      long budgetBytes,
      int device,
      int route,
      int launches,
      long flops,
      byte[] cacheDir,
      int api,
      boolean startEarly,
      boolean lowPriority);

  private static native void release(long handle);

  private native long loadFile(long handle, byte[] path, int descriptor, long offset, long length);

  private native long loadMemory(long handle, ByteBuffer memory);

  private native byte[] deviceName(long handle);

  private native long api(long handle);

  private native byte[] apiReason(long handle);

  private native long budgetBytes(long handle);

  private native long usedBytes(long handle);

  private native long peakBytes(long handle);

  private native void setBudget(long handle, long bytes);

  private native void trim(long handle);

  /** {@code owners} keeps the handles alive. */
  private native void setPipeline(long handle, long[] models, Model[] owners);

  private native void close(long handle);
}
