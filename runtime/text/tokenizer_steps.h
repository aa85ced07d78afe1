// What is done to a text before its words are merged: rewriting, and splitting by a pattern.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tokenizer_table.h"
#include "utf8.h"

namespace flashmem::text::tokenizing {

// Code points, each with two flags that follow it through every step.
using Text = std::u32string;
using TextView = std::u32string_view;
constexpr char32_t kUntrusted = 1U << 31;
constexpr char32_t kFirst = 1U << 30;  // It comes from the first character of the whole text.
constexpr char32_t kFlags = kUntrusted | kFirst;

inline uint32_t point_of(char32_t character) { return character & kIdMask; }
inline std::string bytes_of(char32_t character) { return utf8_of(point_of(character)); }
// Takes the character at `offset`, and moves past it. Throws if it is not UTF-8.
char32_t take_character(std::string_view bytes, size_t& offset);
// What the character map puts for the longest text at `offset` that it knows, or else the character
// there. Moves past what it took.
std::string_view take_mapped(const Table& table, std::string_view bytes, size_t& offset);

// Its canonical decomposition, if the table has normal forms. Hangul syllables stay whole, since
// they would only be composed again.
template <typename Take>
void decompose(const Table& table, char32_t character, const Take& take) {
  const Array<uint64_t>& parts = table.decompositions;
  const uint64_t key = uint64_t{point_of(character)} << 2;
  const size_t found = parts.find(key, kIdBits, 0, parts.size());
  if (found == parts.size()) take(character);
  for (size_t i = 0; i < 4 && found + i < parts.size(); ++i) {
    if (parts[found + i] >> kIdBits != key + i) break;
    take((parts[found + i] & kIdMask) | (character & kFlags));
  }
}

// Any step but a split.
void rewrite(const Table& table, const Step& step, Text& text, std::vector<uint16_t>& states);

// The matches of a pattern, and the stretches between them, in order.
class Stretches {
 public:
  // `states` is working memory, which is in use while this object is.
  Stretches(const Automaton& automaton, TextView text, std::vector<uint16_t>& states);

  bool next();
  size_t begin() const { return begin_; }
  size_t end() const { return end_; }
  bool matched() const { return matched_; }

 private:
  uint16_t choice(size_t row, size_t position) const {
    return automaton_.forward[row * automaton_.states + states_[position]];
  }

  const Automaton& automaton_;
  const std::vector<uint16_t>& states_;
  size_t begin_ = 0;
  size_t end_ = 0;
  bool matched_ = false;
};

// Calls `take` with each piece that is not empty.
template <typename Take>
void split(const Step& step, TextView text, std::vector<uint16_t>& states, const Take& take) {
  const auto behavior = static_cast<Behavior>(step.value);
  size_t start = 0;
  bool before = false;
  const auto cut = [&](size_t end) {
    if (start < end) take(text.substr(start, end - start));
    start = end;
  };
  for (Stretches stretches(step.automaton, text, states); stretches.next();) {
    const bool now = stretches.matched() != ((step.flags & Step::kInvert) != 0);
    const bool joins = (behavior == Behavior::kWithPrevious && now && !before) ||
                       (behavior == Behavior::kWithNext && before && !now) ||
                       (behavior == Behavior::kContiguous && before == now);
    if (!joins) cut(stretches.begin());
    if (behavior == Behavior::kRemoved && now) start = stretches.end();
    before = now;
  }
  cut(text.size());
}

}  // namespace flashmem::text::tokenizing
