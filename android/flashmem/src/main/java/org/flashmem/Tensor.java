package org.flashmem;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;
import java.nio.ShortBuffer;
import java.util.Arrays;

/**
 * An input or output of a {@link Request}: row-major values in native memory.
 *
 * <p>Each getter of a buffer returns the same object every time, rewound, and so allocates nothing.
 * Like any buffer, it belongs to one thread at a time, and to the runtime during a run. After the
 * request is closed it is still safe to touch, and its content is undefined.
 *
 * <p>A package may take a range of sizes. An input then has the sizes that were last set, and an
 * output those of the last successful run; both start at their bounds. The values lie dense at
 * those sizes, and a getter limits its buffer to them, so set the sizes before filling an input.
 */
public final class Tensor {
  private final String name;
  private final String dtype;
  private final boolean isInput;
  private final long[] minShape;
  private final long[] maxShape;
  private final LongBuffer sizes; // Shared with native code.
  private final int elementBytes;
  private final ByteBuffer bytes;
  private final Buffer values;

  Tensor(
      String name,
      String dtype,
      boolean isInput,
      long[] minShape,
      long[] maxShape,
      ByteBuffer sizes,
      ByteBuffer bytes) {
    this.name = name;
    this.dtype = dtype;
    this.isInput = isInput;
    this.minShape = minShape;
    this.maxShape = maxShape;
    this.sizes = sizes.order(ByteOrder.nativeOrder()).asLongBuffer();
    this.bytes = bytes.order(ByteOrder.nativeOrder());
    if (dtype.endsWith("64")) {
      elementBytes = 8;
      values = bytes.asLongBuffer();
    } else if (dtype.endsWith("32")) {
      elementBytes = 4;
      values = dtype.equals("float32") ? bytes.asFloatBuffer() : bytes.asIntBuffer();
    } else if (dtype.endsWith("16")) {
      elementBytes = 2;
      values = bytes.asShortBuffer();
    } else {
      elementBytes = 1;
      values = bytes;
    }
  }

  public String getName() {
    return name;
  }

  /** As numpy names it: {@code float32}, {@code int64}, {@code bool} and so on. */
  public String getDtype() {
    return dtype;
  }

  /** A copy. {@link #getSize} allocates nothing. */
  public long[] getShape() {
    long[] shape = new long[maxShape.length];
    for (int axis = 0; axis < shape.length; axis++) {
      shape[axis] = sizes.get(axis);
    }
    return shape;
  }

  /** A copy of each axis's least size. */
  public long[] getMinShape() {
    return minShape.clone();
  }

  /** A copy of each axis's bound. */
  public long[] getMaxShape() {
    return maxShape.clone();
  }

  public long getSize(int axis) {
    requireAxis(axis);
    return sizes.get(axis);
  }

  /** Sets one size of an input for the runs that follow. A run checks that the inputs agree. */
  public Tensor setSize(int axis, long size) {
    requireAxis(axis);
    requireSettable(axis, size);
    sizes.put(axis, size);
    return this;
  }

  /** Sets all of them, or none if one is wrong. Pass an array that you keep, to make no garbage. */
  public Tensor setShape(long... shape) {
    if (shape.length != maxShape.length) {
      throw new IllegalArgumentException(
          this + " cannot have the shape " + Arrays.toString(shape) + "; give each axis a size");
    }
    for (int axis = 0; axis < shape.length; axis++) {
      requireSettable(axis, shape[axis]);
    }
    for (int axis = 0; axis < shape.length; axis++) {
      sizes.put(axis, shape[axis]);
    }
    return this;
  }

  /** For any type, in the machine's byte order. */
  public ByteBuffer getBytes() {
    ((Buffer) bytes).clear().limit(elements() * elementBytes);
    return bytes;
  }

  /** For {@code float32}. */
  public FloatBuffer getFloats() {
    return view(FloatBuffer.class);
  }

  /** For 64-bit integers. */
  public LongBuffer getLongs() {
    return view(LongBuffer.class);
  }

  /** For 32-bit integers. */
  public IntBuffer getInts() {
    return view(IntBuffer.class);
  }

  /** For 16-bit integers, and the bits of {@code float16}. */
  public ShortBuffer getShorts() {
    return view(ShortBuffer.class);
  }

  @Override
  public String toString() {
    return name + ": " + dtype + Arrays.toString(getShape());
  }

  private void requireAxis(int axis) {
    if (axis < 0 || axis >= maxShape.length) {
      throw new IllegalArgumentException(this + " has no axis " + axis + "; they count from 0");
    }
  }

  private void requireSettable(int axis, long size) {
    if (!isInput) {
      throw new IllegalStateException(this + " is an output; set the sizes of the inputs instead");
    }
    if (size < minShape[axis] || size > maxShape[axis]) {
      throw new IllegalArgumentException(
          "axis " + axis + " of " + this + " cannot be " + size + ": the package takes "
              + minShape[axis] + " to " + maxShape[axis] + "; compile it with a wider range");
    }
  }

  /** The bounds together may be more than any run can have, and so more than there is room for. */
  private int elements() {
    long room = bytes.capacity() / elementBytes;
    long count = 1;
    for (int axis = 0; axis < maxShape.length; axis++) {
      count = Math.min(count * Math.min(sizes.get(axis), room), room);
    }
    return (int) count;
  }

  private <T extends Buffer> T view(Class<T> kind) {
    if (!kind.isInstance(values)) {
      throw new IllegalStateException(
          this + " has no " + kind.getSimpleName() + "; use the getter for its type, or getBytes");
    }
    values.clear().limit(elements());
    return kind.cast(values);
  }
}
