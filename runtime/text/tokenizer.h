// Text to token ids and back, by a table that the compiler made. See docs/text-format.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace flashmem::text {

namespace tokenizing {
struct Table;
}

// Bytes [begin, end) of a text.
struct TextRange {
  size_t begin;
  size_t end;
};

// An immutable view of a table. Any number of threads may share one.
class Tokenizer {
 public:
  // Until it returns, encoding holds this much for each byte of `working_size`, its ids included,
  // and a few KiB more.
  static constexpr size_t kWorkBytesPerByte = 64;

  // Verifies `table`, which may lie at any address and must outlive this object and its copies.
  // Throws if it is damaged or of a later version.
  explicit Tokenizer(std::string_view table);

  // One more than the largest id. A model may have more rows than this.
  int32_t size() const;

  // The bytes of `text`, or the most that it has while it is normalised.
  size_t working_size(std::string_view text) const;

  // Adds no special token, and finds one only where all of it lies within `trusted`: ascending
  // ranges that do not overlap, and may touch. Their borders have no other effect on the ids.
  // Throws if `text` is not UTF-8.
  std::vector<int32_t> encode(std::string_view text,
                              const std::vector<TextRange>& trusted = {}) const;

  // The text of `ids`, taken as the start of a text. An id that has no token gives nothing.
  std::string decode(const int32_t* ids, size_t count, bool skip_special) const;

 private:
  friend class Detokenizer;
  std::shared_ptr<const tokenizing::Table> table_;
};

// Decodes a token at a time, in pieces that are whole UTF-8 characters. Only its constructor
// allocates. A piece may be empty, and stays valid until the next call. For one thread at a time.
class Detokenizer {
 public:
  // In a SentencePiece vocabulary, one bad byte turns its whole run of byte tokens into U+FFFD. So
  // a run is held back until it ends, or until it has `held_bytes`.
  Detokenizer(const Tokenizer& tokenizer, bool skip_special, size_t held_bytes = 256);

  // Forgets what is held. At the start of a text, the space that SentencePiece puts first is
  // dropped; in a continuation it is kept. A new object is at the start.
  void reset(bool at_start);
  std::string_view push(int32_t id);
  // Gives what is held, with U+FFFD for a character that was left unfinished.
  std::string_view finish();

 private:
  bool continues(char byte) const;
  bool complete() const;
  void add_byte(char byte);
  void add_to_run(char byte);
  void spoil_run();
  void end_run();
  std::string_view piece();

  std::shared_ptr<const tokenizing::Table> table_;
  bool skip_special_;
  size_t held_bytes_;
  std::string partial_;  // The start of a character.
  std::string run_;      // Whole characters from byte tokens, which come before `partial_`.
  bool in_run_ = false;
  bool spoiled_ = false;  // The run is not UTF-8.
  bool first_token_ = true;
  bool first_character_ = true;
  std::string piece_;
};

}  // namespace flashmem::text
