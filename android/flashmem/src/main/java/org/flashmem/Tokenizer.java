package org.flashmem;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import java.nio.CharBuffer;
import java.nio.charset.CharacterCodingException;
import java.nio.charset.CodingErrorAction;
import java.util.Objects;

/** A language model's tokens. {@link Model#getTokenizer} gives it. Safe from any thread. */
public final class Tokenizer {
  final Model model; // Reachable for as long as this is, which keeps the handle valid.
  final long handle;

  Tokenizer(Model model, long handle) {
    this.model = model;
    this.handle = handle;
  }

  /** Adds no special token, and finds none in the text. */
  public int[] encode(String text) {
    return encode(handle, utf8(text));
  }

  /** Special tokens are spelled out. */
  public String decode(int[] ids) {
    return decode(ids, false);
  }

  public String decode(int[] ids, boolean skipSpecial) {
    return new String(decode(handle, Objects.requireNonNull(ids), skipSpecial), UTF_8);
  }

  /** How many tokens there are, and so how many logits. */
  public int getVocabularySize() {
    return vocabularySize(handle);
  }

  /** What the model expects before a text that has no template. */
  public int[] getStartTokens() {
    return startTokens(handle);
  }

  public int[] getStopTokens() {
    return stopTokens(handle);
  }

  /** Half of a surrogate pair is refused, where {@code getBytes} would make it a question mark. */
  static byte[] utf8(String text) {
    CharBuffer characters = CharBuffer.wrap(text);
    try {
      ByteBuffer encoded =
          UTF_8.newEncoder().onMalformedInput(CodingErrorAction.REPORT).encode(characters);
      byte[] bytes = new byte[encoded.remaining()];
      encoded.get(bytes);
      return bytes;
    } catch (CharacterCodingException e) {
      throw new FlashMemException(
          FlashMemException.Status.INVALID_ARGUMENT,
          "the text has half of a surrogate pair at index "
              + characters.position()
              + "; cut strings between whole characters");
    }
  }

  private native int[] encode(long handle, byte[] text);

  private native byte[] decode(long handle, int[] ids, boolean skipSpecial);

  private native int vocabularySize(long handle);

  native int maxLength(long handle);

  private native int[] startTokens(long handle);

  private native int[] stopTokens(long handle);
}
