// The parts of a tokenizer's table, as views of its bytes.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace flashmem::text::tokenizing {

constexpr uint32_t kNone = 0xFFFFFFFF;
constexpr int kIdBits = 21;  // Of a token id, and of a code point.
constexpr uint32_t kIdMask = (1 << kIdBits) - 1;

// Little-endian values at any address.
template <typename T>
class Array {
 public:
  Array() = default;
  Array(const char* data, size_t size) : data_(data), size_(size) {}

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const char* data() const { return data_; }

  T operator[](size_t index) const {
    T value;
    std::memcpy(&value, data_ + index * sizeof value, sizeof value);
    return value;
  }

  // The first index in [begin, end) whose value is not below `least`, or `end`.
  size_t search(T least, size_t begin, size_t end) const {
    while (begin < end) {
      const size_t middle = begin + (end - begin) / 2;
      if ((*this)[middle] < least) {
        begin = middle + 1;
      } else {
        end = middle;
      }
    }
    return begin;
  }

  // The index of a value in [begin, end) whose bits from `shift` up are `key`, or `end`.
  size_t find(T key, int shift, size_t begin, size_t end) const {
    const size_t index = search(key << shift, begin, end);
    return index < end && (*this)[index] >> shift == key ? index : end;
  }

 private:
  const char* data_ = nullptr;
  size_t size_ = 0;
};

// A number below 256 for every code point.
struct Classes {
  Array<uint32_t> ranges;

  uint32_t of(uint32_t point) const {
    return ranges[ranges.search((point + 1) << 8, 1, ranges.size()) - 1] & 0xFF;
  }
};

// Node 0 is the root.
struct Trie {
  Array<uint32_t> characters;
  Array<uint32_t> values;
  Array<uint32_t> children;

  // The root, if there is no such child.
  size_t child(size_t node, uint32_t point) const {
    const size_t end = children[node + 1];
    const size_t found = characters.find(point, 0, children[node], end);
    return found == end ? 0 : found;
  }
};

struct Automaton {
  static constexpr uint16_t kFail = 0;
  static constexpr uint16_t kAccept = 1;

  uint32_t states = 0;
  uint32_t class_count = 0;
  Classes classes;
  Array<uint16_t> backward;
  Array<uint16_t> forward;
};

enum class StepKind : uint32_t { kSplit, kReplace, kPrepend, kCompose, kSpellBytes, kMap };
enum class Behavior : uint32_t { kIsolated, kRemoved, kWithPrevious, kWithNext, kContiguous };
enum class Opening : uint32_t { kNothing, kOneSpace, kFirstTokensSpaces };

struct Step {
  static constexpr uint32_t kInvert = 1;  // Of a split.
  static constexpr uint32_t kUnlessPresent = 1;
  static constexpr uint32_t kOnlyFirst = 2;

  StepKind kind;
  uint32_t value;  // A behavior, or a code point.
  uint32_t flags;
  Automaton automaton;
};

struct Merge {
  uint32_t rank;  // kNone if the pair does not merge.
  uint32_t result;
};

struct Table {
  // Above a token's offset.
  static constexpr uint32_t kSpecial = 1U << 31;
  static constexpr uint32_t kByte = 1U << 30;
  static constexpr uint32_t kAbsent = 1U << 29;
  // Above an added token's id.
  static constexpr uint32_t kLeftStrip = 1U << kIdBits;
  static constexpr uint32_t kRightStrip = 2U << kIdBits;
  static constexpr uint32_t kSingleWord = 4U << kIdBits;
  // In `neighbours`.
  static constexpr uint32_t kWhiteSpace = 1;
  static constexpr uint32_t kWordCharacter = 2;

  // Verifies everything that the other code relies on to stay in bounds and to end.
  explicit Table(std::string_view bytes);

  uint32_t size() const { return tokens.size() - 1; }
  uint32_t offset(uint32_t id) const { return tokens[id] % kAbsent; }

  std::string_view text(uint32_t id) const {
    return {texts.data() + offset(id), offset(id + 1) - offset(id)};
  }

  Merge merge(uint32_t left, uint32_t right) const {
    const size_t end = merge_starts[left + 1];
    const size_t found = merges.find(right, 64 - kIdBits, merge_starts[left], end);
    if (found == end) return {kNone, 0};
    const uint64_t entry = merges[found];
    return {static_cast<uint32_t>(entry >> kIdBits) % (2 << kIdBits),
            static_cast<uint32_t>(entry) & kIdMask};
  }

  bool ignore_merges;
  bool fuse_unknown;
  uint32_t unknown;
  Opening opening;
  Array<uint32_t> tokens;
  Array<char> texts;
  size_t longest_bytes = 0;
  Array<uint32_t> merge_starts;
  Array<uint64_t> merges;
  Trie words;
  Array<uint32_t> byte_tokens;
  Trie raw_added;
  Trie normalized_added;
  Classes neighbours;
  Array<uint32_t> combining_classes;
  Array<uint64_t> decompositions;
  Array<uint64_t> compositions;
  // With a score for each token, words are cut into the likeliest pieces, and not merged.
  Array<double> scores;
  double unknown_score = 0;
  // SentencePiece's character map: a double-array trie over UTF-8, and the texts that it gives.
  Array<uint32_t> map_units;
  Array<char> map_texts;
  std::vector<Step> normalizer;
  std::vector<Step> pre_tokenizer;
};

}  // namespace flashmem::text::tokenizing
