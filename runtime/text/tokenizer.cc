#include "tokenizer.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "error.h"
#include "tokenizer_steps.h"

namespace flashmem::text {
namespace tokenizing {
namespace {

constexpr size_t kMostTextBytes = size_t{1} << 26;  // So that a position in a word has 32 bits.
constexpr char32_t kSpaceMark = 0x2581;

Text read_text(std::string_view bytes, const std::vector<TextRange>& trusted) {
  if (bytes.size() > kMostTextBytes) {
    fail(FLASHMEM_INVALID_ARGUMENT, "a text of %zu bytes is too long to encode; give at most %zu",
         bytes.size(), kMostTextBytes);
  }
  Text text;
  text.reserve(bytes.size());
  auto range = trusted.begin();
  for (size_t offset = 0; offset < bytes.size();) {
    while (range != trusted.end() && range->end <= offset) ++range;
    const bool is_trusted = range != trusted.end() && range->begin <= offset;
    const char32_t flags = (is_trusted ? 0 : kUntrusted) | (offset == 0 ? kFirst : 0);
    text.push_back(take_character(bytes, offset) | flags);
  }
  return text;
}

// Merges the characters of one word after another, the best pair first.
class Merger {
 public:
  Merger(const Table& table, std::vector<int32_t>& ids) : table_(table), ids_(ids) {}

  void add(TextView word) {
    if (const uint32_t id = table_.ignore_merges ? find(word) : kNone; id != kNone) {
      ids_.push_back(static_cast<int32_t>(id));
      return;
    }
    spell(word);
    queue_.reserve(2 * symbols_.size());  // A merge takes one out and puts at most two in.
    for (uint32_t i = 0; i < symbols_.size(); ++i) offer(i);
    while (!queue_.empty()) merge_best();
    for (uint32_t i = 0; i < symbols_.size(); i = symbols_[i].next) {
      ids_.push_back(static_cast<int32_t>(symbols_[i].id));
    }
  }

 private:
  struct Symbol {
    uint32_t id;
    uint32_t previous;  // kNone for the first.
    uint32_t next;      // Past the end for the last, and for one that was merged away.
  };

  uint32_t find(TextView word) const {
    size_t node = 0;
    for (const char32_t character : word) {
      node = table_.words.child(node, point_of(character));
      if (node == 0) return kNone;
    }
    return table_.words.values[node];
  }

  void append(uint32_t id) {
    const auto index = static_cast<uint32_t>(symbols_.size());
    symbols_.push_back({id, index - 1, index + 1});
  }

  bool append_bytes(char32_t character) {
    if (table_.byte_tokens.empty()) return false;
    const std::string bytes = bytes_of(character);
    const auto missing = [&](uint8_t byte) { return table_.byte_tokens[byte] == kNone; };
    if (std::any_of(bytes.begin(), bytes.end(), missing)) return false;
    for (const uint8_t byte : bytes) append(table_.byte_tokens[byte]);
    return true;
  }

  // As in `tokenizers`, the unknown token waits for the next character that has its own token.
  void spell(TextView word) {
    size_t most = word.size();
    if (!table_.byte_tokens.empty()) {
      for (const char32_t each : word)
        most += find({&each, 1}) == kNone ? bytes_of(each).size() - 1 : 0;
    }
    symbols_.clear();
    symbols_.reserve(most);
    bool waiting = false;
    for (const char32_t character : word) {
      if (const uint32_t id = find({&character, 1}); id != kNone) {
        if (waiting) append(table_.unknown);
        waiting = false;
        append(id);
      } else if (!append_bytes(character) && table_.unknown != kNone) {
        if (waiting && !table_.fuse_unknown) append(table_.unknown);
        waiting = true;
      }
    }
    if (waiting) append(table_.unknown);
  }

  Merge merge_at(uint32_t left) const {
    if (left == kNone || symbols_[left].next >= symbols_.size()) return {kNone, 0};
    return table_.merge(symbols_[left].id, symbols_[symbols_[left].next].id);
  }

  void offer(uint32_t left) {
    const Merge merge = merge_at(left);
    if (merge.rank == kNone) return;
    queue_.push_back(uint64_t{merge.rank} << 32 | left);
    std::push_heap(queue_.begin(), queue_.end(), std::greater());
  }

  void merge_best() {
    std::pop_heap(queue_.begin(), queue_.end(), std::greater());
    const uint64_t best = queue_.back();
    queue_.pop_back();
    const auto left = static_cast<uint32_t>(best);
    const Merge merge = merge_at(left);
    if (merge.rank != best >> 32) return;  // One of the pair has changed since.
    Symbol& symbol = symbols_[left];
    symbol.id = merge.result;
    symbol.next = std::exchange(symbols_[symbol.next].next, kNone);
    if (symbol.next < symbols_.size()) symbols_[symbol.next].previous = left;
    offer(symbol.previous);
    offer(left);
  }

  const Table& table_;
  std::vector<int32_t>& ids_;
  std::vector<Symbol> symbols_;
  std::vector<uint64_t> queue_;  // A heap of ranks, each above the position of its left symbol.
};

// Cuts a word into the pieces whose scores add up to the most. Unknown characters in a row are one.
void add_likeliest(const Table& table, TextView word, std::vector<int32_t>& ids) {
  struct Last {
    double score;  // Of the best way to here.
    uint32_t start;
    uint32_t id;
  };
  std::vector<Last> best(word.size() + 1, {0, 0, kNone});
  for (uint32_t start = 0; start < word.size(); ++start) {
    const auto offer = [&](size_t end, uint32_t id, double score) {
      score += best[start].score;
      if (best[end].id == kNone || score > best[end].score) best[end] = {score, start, id};
    };
    bool is_known = false;
    size_t node = 0;
    for (size_t i = start; i < word.size() && (node = table.words.child(node, point_of(word[i])));
         ++i) {
      if (const uint32_t id = table.words.values[node]; id != kNone) {
        offer(i + 1, id, table.scores[id]);
        is_known |= i == start;
      }
    }
    if (!is_known) offer(start + 1, table.unknown, table.unknown_score);
  }
  const size_t first = ids.size();
  for (size_t end = word.size(); end > 0; end = best[end].start) {
    const auto id = static_cast<int32_t>(best[end].id);
    if (best[end].id != table.unknown || ids.size() == first || ids.back() != id) ids.push_back(id);
  }
  std::reverse(ids.begin() + first, ids.end());
}

class Encoder {
 public:
  Encoder(const Table& table, std::vector<int32_t>& ids)
      : table_(table), ids_(ids), merger_(table, ids), levels_(table.pre_tokenizer.size()) {}

  void encode(TextView text) {
    Text normalized;
    std::vector<uint16_t> states;
    find_added(table_.raw_added, text, [&](TextView raw) {
      normalized = raw;
      for (const Step& step : table_.normalizer) rewrite(table_, step, normalized, states);
      find_added(table_.normalized_added, normalized, [&](TextView rest) { take_steps(0, rest); });
    });
  }

 private:
  struct Level {
    Text text;
    std::vector<uint16_t> states;
  };

  struct Match {
    size_t end;
    uint32_t value;  // kNone if the text up to `end` is to be passed over.
  };

  bool is(uint32_t kind, char32_t character) const {
    return (table_.neighbours.of(point_of(character)) & kind) != 0;
  }

  // The longest added token at `start`.
  Match match(const Trie& trie, TextView text, size_t start) const {
    Match best{start + 1, kNone};
    size_t untrusted = 0;
    bool any_trusted = false;
    size_t node = 0;
    for (size_t i = start; i < text.size() && (node = trie.child(node, point_of(text[i]))); ++i) {
      any_trusted |= (text[i] & kUntrusted) == 0;
      untrusted += (text[i] & kUntrusted) != 0;
      const uint32_t value = trie.values[node];
      if (value == kNone) continue;
      // A normalised token may start with SentencePiece's space, whoever wrote that.
      const bool spaced = text[start] == (text[start] & kFirst) + (kSpaceMark | kUntrusted);
      const bool trusted = any_trusted && untrusted == (spaced ? 1 : 0);
      if (trusted || (table_.tokens[value & kIdMask] & Table::kSpecial) == 0) {
        best = {i + 1, value};
      } else if (!any_trusted) {
        best = {i + 1, kNone};  // As in `tokenizers`, it hides the added tokens inside it.
      }
    }
    if (best.value != kNone && (best.value & Table::kSingleWord) != 0 &&
        ((start > 0 && is(Table::kWordCharacter, text[start - 1])) ||
         (best.end < text.size() && is(Table::kWordCharacter, text[best.end])))) {
      best.value = kNone;
    }
    return best;
  }

  // Gives the added tokens their ids, and calls `take` with the text between them.
  template <typename Take>
  void find_added(const Trie& trie, TextView text, const Take& take) {
    size_t done = 0;
    size_t spaces_end = 0;  // Remembered, so that no run of spaces is walked twice.
    for (size_t next = 0; next < text.size();) {
      size_t start = next;
      const auto [end, value] = match(trie, text, start);
      next = end;
      if (value == kNone) continue;
      if ((value & Table::kLeftStrip) != 0) {
        while (start > done && is(Table::kWhiteSpace, text[start - 1])) --start;
      }
      if (start > done) take(text.substr(done, start - done));
      ids_.push_back(static_cast<int32_t>(value & kIdMask));
      done = end;
      if ((value & Table::kRightStrip) != 0) {
        spaces_end = std::max(spaces_end, end);
        while (spaces_end < text.size() && is(Table::kWhiteSpace, text[spaces_end])) ++spaces_end;
        done = spaces_end;
      }
    }
    if (done < text.size()) take(text.substr(done));
  }

  // The depth is that of the table's steps, which is limited.
  void take_steps(size_t depth, TextView text) {
    if (text.empty()) return;
    if (depth == levels_.size()) {
      return table_.scores.empty() ? merger_.add(text) : add_likeliest(table_, text, ids_);
    }
    const Step& step = table_.pre_tokenizer[depth];
    Level& level = levels_[depth];
    if (step.kind == StepKind::kSplit) {
      return split(step, text, level.states, [&](TextView piece) { take_steps(depth + 1, piece); });
    }
    level.text.reserve(text.size() + 1);
    level.text = text;
    rewrite(table_, step, level.text, level.states);
    take_steps(depth + 1, level.text);
  }

  const Table& table_;
  std::vector<int32_t>& ids_;
  Merger merger_;
  std::vector<Level> levels_;
};

}  // namespace
}  // namespace tokenizing

Tokenizer::Tokenizer(std::string_view table) : table_(std::make_shared<tokenizing::Table>(table)) {}

int32_t Tokenizer::size() const { return static_cast<int32_t>(table_->size()); }

size_t Tokenizer::working_size(std::string_view text) const {
  size_t size_bytes = 0;
  for (size_t offset = 0; offset < text.size() && !table_->decompositions.empty();) {
    tokenizing::decompose(*table_, tokenizing::take_character(text, offset),
                          [&](char32_t part) { size_bytes += tokenizing::bytes_of(part).size(); });
  }
  for (size_t offset = 0; offset < text.size() && !table_->map_units.empty();) {
    size_bytes += tokenizing::take_mapped(*table_, text, offset).size();
  }
  return std::max(size_bytes, text.size());
}

std::vector<int32_t> Tokenizer::encode(std::string_view text,
                                       const std::vector<TextRange>& trusted) const {
  std::vector<int32_t> ids;
  tokenizing::Encoder(*table_, ids).encode(tokenizing::read_text(text, trusted));
  return ids;
}

std::string Tokenizer::decode(const int32_t* ids, size_t count, bool skip_special) const {
  Detokenizer detokenizer(*this, skip_special, count + 1);
  std::string text;
  for (size_t i = 0; i < count; ++i) text += detokenizer.push(ids[i]);
  text += detokenizer.finish();
  return text;
}

}  // namespace flashmem::text
