package org.flashmem;

import java.io.File;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;

/**
 * Tokens and their cache, which counts in the engine's budget until this is closed.
 *
 * <p>Safe from any thread. Calls take turns, but {@link #cancel} and the figures do not wait for
 * one. A call that fails leaves the tokens as they were.
 */
public final class Conversation implements AutoCloseable {
  /** What {@link Model#newConversation(Options)} takes. */
  public static final class Options {
    private final Map<String, Value> values = new LinkedHashMap<>();
    private byte[] system;
    private long priority;

    /** Without it, the system prompt is left to the chat template. */
    public Options system(String prompt) {
      system = terminated(prompt);
      return this;
    }

    /** One of the chat template's own values, such as {@code enable_thinking}. */
    public Options value(String name, boolean value) {
      return put(name, Value.BOOLEAN, value ? 1 : 0, null);
    }

    public Options value(String name, long value) {
      return put(name, Value.INTEGER, value, null);
    }

    public Options value(String name, double value) {
      return put(name, Value.REAL, Double.doubleToRawLongBits(value), null);
    }

    /** Null is the template's {@code none}. */
    public Options value(String name, String value) {
      return value == null
          ? put(name, Value.NONE, 0, null)
          : put(name, Value.TEXT, 0, terminated(value));
    }

    /** Of its runs. A higher one overtakes a lower one. */
    public Options priority(long value) {
      priority = value;
      return this;
    }

    private Options put(String name, int type, long bits, byte[] text) {
      values.put(name, new Value(terminated(name), type, bits, text));
      return this;
    }

    /** For text that C takes up to its first NUL. */
    private static byte[] terminated(String text) {
      if (text.indexOf('\0') >= 0) {
        throw new IllegalArgumentException(
            "a system prompt or a template's value cannot hold a NUL character");
      }
      return Tokenizer.utf8(text);
    }
  }

  /** A {@code flashmem_template_value}. Native code reads its fields. */
  private static final class Value {
    static final int NONE = 0, BOOLEAN = 1, INTEGER = 2, REAL = 3, TEXT = 4;

    final byte[] name;
    final int type;
    final long bits;
    final byte[] text;

    Value(byte[] name, int type, long bits, byte[] text) {
      this.name = name;
      this.type = type;
      this.bits = bits;
      this.text = text;
    }
  }

  private final Tokenizer tokenizer;
  private final long handle;
  // Held for each call that changes the conversation, since that ends the life of a step's text.
  private final Object lock = new Object();
  private Generation current; // Guarded by lock.

  Conversation(Tokenizer tokenizer, Options options) {
    this.tokenizer = tokenizer;
    Value[] values = options.values.values().toArray(new Value[0]);
    long created = create(tokenizer.handle, options.system, values, options.priority);
    handle = created;
    Reaper.watch(this, () -> release(created, tokenizer));
  }

  /** Begins the reply to a user's message, with the model's own sampling. */
  public Generation reply(String message) {
    return reply(message, new Sampling());
  }

  /** Applies the chat template, and drops the oldest turns if the cache is full. */
  public Generation reply(String message, Sampling sampling) {
    return begin(Tokenizer.utf8(message), sampling);
  }

  /** Begins to continue the tokens as they are. */
  public Generation generate(Sampling sampling) {
    return begin(null, sampling);
  }

  /**
   * Runs the model's encoder, and forgets all tokens. {@link #generate} may then follow at once.
   *
   * @param inputs the model's {@code newRequest("encode")}, filled in
   */
  public void encode(Request inputs) {
    synchronized (lock) {
      inputs.lend(tokenizer.model, "encode", request -> encode(handle, request));
    }
  }

  /** Adds any number of tokens. */
  public void feed(int[] ids) {
    feed(ids, null);
  }

  /** Also fills {@code logits}, unless it is null, with the last token's. */
  public void feed(int[] ids, float[] logits) {
    if (logits != null && logits.length != tokenizer.getVocabularySize()) {
      throw new IllegalArgumentException(
          "there are "
              + tokenizer.getVocabularySize()
              + " logits and the array holds "
              + logits.length
              + "; give one of that size");
    }
    synchronized (lock) {
      feed(handle, Objects.requireNonNull(ids), logits);
    }
  }

  /** Goes back to when the conversation had this many tokens. */
  public void rewind(int length) {
    if (length < 0) {
      throw new IllegalArgumentException("a length cannot be " + length + "; give 0 or more");
    }
    synchronized (lock) {
      rewind(handle, length);
    }
  }

  /** Writes the turns, the tokens and the cache. The file is replaced whole or not at all. */
  public void save(File file) {
    synchronized (lock) {
      save(handle, Engine.encode(file.getPath()));
    }
  }

  /** Replaces the conversation. A file that is damaged or is another package's is refused. */
  public void restore(File file) {
    synchronized (lock) {
      restore(handle, Engine.encode(file.getPath()));
    }
  }

  /** Ends the generation that has begun, or makes a {@code feed} in progress fail. */
  public void cancel() {
    cancel(handle);
  }

  public int[] getTokens() {
    return tokens(handle);
  }

  /** In tokens. */
  public int getLength() {
    return length(handle);
  }

  public int getMaxLength() {
    return tokenizer.maxLength(tokenizer.handle);
  }

  /** How many turns have been dropped to make room. */
  public int getDroppedTurns() {
    return droppedTurns(handle);
  }

  /** Of the latest feed or generation, up to its first new token. 0 if there is none. */
  public double getPrefillTokensPerSecond() {
    return prefillRate(handle);
  }

  /** Of the latest generation, after its first token. 0 if there is none. */
  public double getDecodeTokensPerSecond() {
    return decodeRate(handle);
  }

  /** Cancels a call in progress, waits for it, and gives the cache's room back. */
  @Override
  public void close() {
    cancel(handle);
    synchronized (lock) {
      close(handle);
    }
  }

  private Generation begin(byte[] message, Sampling sampling) {
    synchronized (lock) {
      begin(handle, tokenizer.handle, message, Objects.requireNonNull(sampling));
      current = new Generation(this);
      return current;
    }
  }

  /** Fills in the token and the end, and returns the text if it is wanted and there is any. */
  byte[] step(Generation generation, int[] step, boolean wantsText) {
    synchronized (lock) {
      return generation == current ? next(handle, step, wantsText) : null;
    }
  }

  private native long create(long text, byte[] system, Value[] values, long priority);

  /** {@code tokenizer} is passed so that it and its model outlive the conversation. */
  private static native void release(long handle, Tokenizer tokenizer);

  private native void begin(long handle, long text, byte[] message, Sampling sampling);

  private native byte[] next(long handle, int[] step, boolean wantsText);

  private native void encode(long handle, long request);

  private native void feed(long handle, int[] ids, float[] logits);

  private native void rewind(long handle, int length);

  private native void save(long handle, byte[] path);

  private native void restore(long handle, byte[] path);

  private native void cancel(long handle);

  private native int[] tokens(long handle);

  private native int length(long handle);

  private native int droppedTurns(long handle);

  private native double prefillRate(long handle);

  private native double decodeRate(long handle);

  private native void close(long handle);
}
