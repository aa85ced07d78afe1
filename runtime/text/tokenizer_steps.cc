#include "tokenizer_steps.h"

#include <algorithm>

#include "error.h"

namespace flashmem::text::tokenizing {
namespace {

constexpr size_t kMostMappedBytes = 128;
// Hangul syllables are numbered by their leading, vowel and trailing parts.
constexpr uint32_t kSyllable = 0xAC00, kLeading = 0x1100, kVowel = 0x1161, kTrailing = 0x11A7;
constexpr uint32_t kLeadings = 19, kVowels = 21, kTrailings = 28;

uint32_t combining_class(const Table& table, char32_t character) {
  const Array<uint32_t>& classes = table.combining_classes;
  const size_t found = classes.find(point_of(character), 8, 0, classes.size());
  return found == classes.size() ? 0 : classes[found] & 0xFF;
}

uint32_t composition(const Table& table, uint32_t first, uint32_t second) {
  if (first - kLeading < kLeadings && second - kVowel < kVowels) {
    return kSyllable + ((first - kLeading) * kVowels + second - kVowel) * kTrailings;
  }
  if (first - kSyllable < kLeadings * kVowels * kTrailings &&
      (first - kSyllable) % kTrailings == 0 && second - kTrailing - 1 < kTrailings - 1) {
    return first + second - kTrailing;
  }
  const Array<uint64_t>& pairs = table.compositions;
  const size_t found = pairs.find(uint64_t{first} << kIdBits | second, kIdBits, 0, pairs.size());
  return found == pairs.size() ? kNone : pairs[found] & kIdMask;
}

void order_marks(const Table& table, Text& text) {
  const auto is_mark = [&](char32_t character) { return combining_class(table, character) != 0; };
  for (auto end = text.begin(); end != text.end();) {
    const auto begin = std::find_if(end, text.end(), is_mark);
    end = std::find_if_not(begin, text.end(), is_mark);
    if (end - begin < 2) continue;
    std::stable_sort(begin, end, [&](char32_t a, char32_t b) {
      return combining_class(table, a) < combining_class(table, b);
    });
  }
}

void compose(const Table& table, Text& text) {
  Text apart;
  apart.reserve(text.size());
  for (const char32_t whole : text) decompose(table, whole, [&](char32_t part) { apart += part; });
  text = std::move(apart);
  order_marks(table, text);
  size_t size = 0;
  size_t starter = Text::npos;
  uint32_t last_class = 0;
  for (const char32_t character : text) {
    const uint32_t own_class = combining_class(table, character);
    if (starter != Text::npos && (starter + 1 == size || last_class < own_class)) {
      const uint32_t both = composition(table, point_of(text[starter]), point_of(character));
      if (both != kNone) {
        text[starter] = both | ((text[starter] | character) & kFlags);
        continue;
      }
    }
    if (own_class == 0) starter = size;
    last_class = own_class;
    text[size++] = character;
  }
  text.resize(size);
}

void replace(const Step& step, Text& text, std::vector<uint16_t>& states) {
  size_t size = 0;
  for (Stretches stretches(step.automaton, text, states); stretches.next();) {
    char32_t flags = 0;
    for (size_t i = stretches.begin(); i < stretches.end(); ++i) {
      flags = (flags & kUntrusted) | (text[i] & kFlags);  // It stands where the last one did.
      if (!stretches.matched()) text[size++] = text[i];
    }
    if (stretches.matched() && stretches.begin() < stretches.end() && step.value != kNone) {
      text[size++] = step.value | flags;
    }
  }
  text.resize(size);
}

void prepend(const Step& step, Text& text) {
  if (text.empty()) return;
  if ((step.flags & Step::kUnlessPresent) != 0 && point_of(text[0]) == step.value) return;
  if ((step.flags & Step::kOnlyFirst) != 0 && (text[0] & kFirst) == 0) return;
  text.insert(text.begin(), step.value | (text[0] & kFlags));
}

// A byte that prints in Latin-1 stands for itself, and the others follow from 256 in order.
char32_t spelling(uint8_t byte) {
  if (byte <= 0x20) return 256 + byte;
  if (byte >= 0x7F && byte <= 0xA0) return 256 + 33 + (byte - 0x7F);
  return byte == 0xAD ? 256 + 33 + 34 : byte;
}

void spell_bytes(Text& text) {
  size_t size = 0;
  for (const char32_t character : text) size += bytes_of(character).size();
  size_t from = text.size();
  text.resize(size);
  while (from > 0) {
    const char32_t character = text[--from];
    const std::string bytes = bytes_of(character);
    for (auto byte = bytes.rbegin(); byte != bytes.rend(); ++byte) {
      text[--size] = spelling(*byte) | (character & kFlags);
    }
  }
}

void map_characters(const Table& table, Text& text) {
  std::string bytes;
  for (const char32_t character : text) bytes += bytes_of(character);
  Text mapped;
  for (size_t offset = 0, from = 0, done_bytes = 0; offset < bytes.size();) {
    const std::string_view part = take_mapped(table, bytes, offset);
    char32_t flags = 0;
    for (; done_bytes < offset; done_bytes += bytes_of(text[from++]).size()) {
      flags |= text[from] & kFlags;
    }
    for (size_t at = 0; at < part.size();) mapped += take_character(part, at) | flags;
  }
  text = std::move(mapped);
}

}  // namespace

char32_t take_character(std::string_view bytes, size_t& offset) {
  if (const auto point = next_character(bytes, offset)) return *point;
  fail(FLASHMEM_INVALID_ARGUMENT, "the text is not UTF-8 at byte %zu (0x%02X); convert it first",
       offset, static_cast<uint8_t>(bytes[offset]));
}

std::string_view take_mapped(const Table& table, std::string_view bytes, size_t& offset) {
  const Array<uint32_t>& units = table.map_units;
  const auto unit_at = [&](size_t node) { return node < units.size() ? units[node] : kNone; };
  const auto children = [](uint32_t unit) { return unit >> 10 << ((unit & 512) >> 6); };
  const auto is_border = [](std::string_view text, size_t at) {
    return at == text.size() || (at < text.size() && (text[at] & 0xC0) != 0x80);
  };
  const std::string_view texts(table.map_texts.data(), table.map_texts.size());
  const size_t start = offset;
  take_character(bytes, offset);
  std::string_view found = bytes.substr(start, offset - start);
  size_t node = children(unit_at(0));
  for (size_t at = start; at < std::min(bytes.size(), start + kMostMappedBytes); ++at) {
    const auto byte = static_cast<uint8_t>(bytes[at]);
    const uint32_t unit = unit_at(node ^= byte);
    if (byte == 0 || (unit & 0x800000FF) != byte) break;
    node ^= children(unit);
    const size_t place = unit_at(node) & 0x7FFFFFFF;
    if ((unit & 256) == 0 || !is_border(bytes, at + 1) || !is_border(texts, place)) continue;
    const size_t size = texts.substr(place, kMostMappedBytes).find('\0');
    if (size == std::string_view::npos) continue;
    found = texts.substr(place, size);
    offset = at + 1;
  }
  return found;
}

void rewrite(const Table& table, const Step& step, Text& text, std::vector<uint16_t>& states) {
  if (step.kind == StepKind::kReplace) replace(step, text, states);
  if (step.kind == StepKind::kPrepend) prepend(step, text);
  if (step.kind == StepKind::kCompose) compose(table, text);
  if (step.kind == StepKind::kSpellBytes) spell_bytes(text);
  if (step.kind == StepKind::kMap) map_characters(table, text);
}

Stretches::Stretches(const Automaton& automaton, TextView text, std::vector<uint16_t>& states)
    : automaton_(automaton), states_(states) {
  states.assign(text.size() + 1, 0);
  for (size_t i = text.size(); i-- > 0;) {
    const size_t row = size_t{states[i + 1]} * automaton.class_count;
    states[i] = automaton.backward[row + automaton.classes.of(point_of(text[i]))];
  }
}

bool Stretches::next() {
  const size_t size = states_.size() - 1;
  begin_ = end_;
  if (begin_ == size) return false;
  uint16_t next = choice(0, begin_);
  // An empty match does not count where another has just ended.
  matched_ = next > Automaton::kAccept || (next == Automaton::kAccept && !matched_);
  if (matched_) {
    while (next > Automaton::kAccept && end_ < size) next = choice(next - 1, ++end_);
  } else {
    ++end_;
    while (end_ < size && choice(0, end_) == Automaton::kFail) ++end_;
  }
  return true;
}

}  // namespace flashmem::text::tokenizing
