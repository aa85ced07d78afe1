#include "tokenizer_table.h"

#include <algorithm>
#include <array>

#include "error.h"
#include "utf8.h"

namespace flashmem::text::tokenizing {
namespace {

constexpr uint32_t kVersion = 2;  // Version 1 ends after its steps.
constexpr double kUnknownPenalty = 10;
constexpr size_t kMostTokenBytes = 4096;
constexpr uint32_t kCodePoints = 0x110000;
constexpr std::array<int, 6> kMostSteps{16, 16, 2, 1, 1, 1};  // By kind.

void require(bool holds, const char* what) {
  if (holds) return;
  fail(FLASHMEM_BAD_PACKAGE, "the package's tokenizer is damaged (%s); compile it again", what);
}

template <typename T, typename Test>
void require_all(const Array<T>& array, const char* what, Test test) {
  for (size_t i = 0; i < array.size(); ++i) require(test(array[i]), what);
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  bool ended() const { return rest_.empty(); }
  uint32_t word() { return take<uint32_t>(1)[0]; }

  template <typename T>
  Array<T> take(size_t count) {
    require(count <= rest_.size() / sizeof(T), "it ends early");
    const Array<T> values(rest_.data(), count);
    rest_.remove_prefix(count * sizeof(T));
    return values;
  }

  template <typename T>
  Array<T> array() {
    return take<T>(word());
  }

  // Where each of `count` parts starts, and where the last one ends.
  Array<uint32_t> starts(size_t count, const char* what) {
    const auto values = array<uint32_t>();
    require(values.size() == count + 1, what);
    for (size_t i = 0; i < count; ++i) require(values[i] <= values[i + 1], what);
    return values;
  }

  Trie trie(uint32_t tokens, uint32_t id_mask) {
    Trie trie{array<uint32_t>(), array<uint32_t>(), {}};
    const size_t nodes = trie.characters.size();
    trie.children = starts(nodes, "a trie's children");
    require(nodes > 0 && trie.values.size() == nodes && trie.children[nodes] == nodes, "a trie");
    for (size_t i = 0; i < nodes; ++i) require(trie.children[i] > i, "a loop in a trie");
    require_all(trie.values, "a trie's token",
                [&](uint32_t value) { return value == kNone || (value & id_mask) < tokens; });
    return trie;
  }

  Classes classes(uint32_t count) {
    const Classes classes{array<uint32_t>()};
    require(!classes.ranges.empty(), "no classes");
    require_all(classes.ranges, "a class", [&](uint32_t range) { return (range & 0xFF) < count; });
    return classes;
  }

  Automaton automaton() {
    Automaton automaton;
    const uint32_t states = automaton.states = word();
    automaton.class_count = word();
    automaton.classes = classes(automaton.class_count);
    automaton.backward = array<uint16_t>();
    automaton.forward = array<uint16_t>();
    require(states > 0 && automaton.backward.size() == uint64_t{states} * automaton.class_count,
            "a pattern's size");
    const size_t rows = automaton.forward.size() / states;
    require(rows > 0, "a pattern's size");
    require_all(automaton.backward, "a state", [&](uint16_t state) { return state < states; });
    require_all(automaton.forward, "a place", [&](uint16_t next) { return next <= rows; });
    return automaton;
  }

  Step step() {
    const uint32_t kind = word();
    require(kind < kMostSteps.size() && ++step_counts_[kind] <= kMostSteps[kind], "its steps");
    Step step{static_cast<StepKind>(kind), word(), word(), {}};
    const bool replaces = step.kind == StepKind::kReplace;
    if (step.kind == StepKind::kSplit) {
      require(step.value <= static_cast<uint32_t>(Behavior::kContiguous), "a split's behavior");
    } else {
      require(step.value < kCodePoints || (replaces && step.value == kNone), "a character");
    }
    if (step.kind == StepKind::kSplit || replaces) step.automaton = automaton();
    return step;
  }

 private:
  std::string_view rest_;
  std::array<int, kMostSteps.size()> step_counts_{};
};

void read_vocabulary(Reader& reader, Table& table) {
  table.tokens = reader.array<uint32_t>();
  table.texts = reader.array<char>();
  require(!table.tokens.empty() && table.size() <= kIdMask + 1, "the vocabulary's size");
  for (uint32_t id = 0; id < table.size(); ++id) {
    const size_t size_bytes = table.offset(id + 1) - table.offset(id);
    require(size_bytes <= kMostTokenBytes, "a token's length");
    require(size_bytes == 1 || (table.tokens[id] & Table::kByte) == 0, "a byte token");
    table.longest_bytes = std::max(table.longest_bytes, size_bytes);
  }
  require(table.offset(table.size()) == table.texts.size(), "the tokens' text");
}

void read_model(Reader& reader, Table& table) {
  const uint32_t size = table.size();
  const auto token_or_none = [&](uint32_t id) { return id < size || id == kNone; };
  require(token_or_none(table.unknown), "the unknown token");
  table.merge_starts = reader.starts(size, "the merges' order");
  table.merges = reader.array<uint64_t>();
  require(table.merge_starts[size] == table.merges.size(), "the number of merges");
  require_all(table.merges, "a merge", [&](uint64_t merge) { return (merge & kIdMask) < size; });
  table.words = reader.trie(size, kNone);
  table.byte_tokens = reader.array<uint32_t>();
  require(table.byte_tokens.empty() || table.byte_tokens.size() == 256, "the byte tokens");
  require_all(table.byte_tokens, "a byte's token", token_or_none);
}

void read_pieces(Reader& reader, Table& table) {
  table.scores = reader.array<double>();
  require(table.scores.empty() || (table.scores.size() == table.size() && table.unknown != kNone),
          "the scores");
  for (size_t id = 0; id < table.scores.size(); ++id) {
    table.unknown_score = std::min(table.unknown_score, table.scores[id] - kUnknownPenalty);
  }
  table.map_units = reader.array<uint32_t>();
  table.map_texts = reader.array<char>();
  require(is_utf8({table.map_texts.data(), table.map_texts.size()}), "the character map");
}

}  // namespace

Table::Table(std::string_view bytes) {
  Reader reader(bytes);
  require(std::string_view(reader.take<char>(4).data(), 4) == "FMTK", "its first bytes");
  const uint32_t version = reader.word();
  if (version == 0 || version > kVersion) {
    fail(FLASHMEM_BAD_PACKAGE,
         "the package's tokenizer has version %u, and this library reads version %u; update the "
         "library, or compile the package again",
         version, kVersion);
  }
  const uint32_t flags = reader.word();
  ignore_merges = (flags & 1) != 0;
  fuse_unknown = (flags & 2) != 0;
  unknown = reader.word();
  opening = static_cast<Opening>(reader.word());
  require(flags < 4 && opening <= Opening::kFirstTokensSpaces, "its settings");
  read_vocabulary(reader, *this);
  read_model(reader, *this);
  raw_added = reader.trie(size(), kIdMask);
  normalized_added = reader.trie(size(), kIdMask);
  neighbours = reader.classes(4);
  combining_classes = reader.array<uint32_t>();
  decompositions = reader.array<uint64_t>();
  compositions = reader.array<uint64_t>();
  const uint32_t normalizing = reader.word();
  const uint32_t splitting = reader.word();
  while (normalizer.size() < normalizing) {
    normalizer.push_back(reader.step());
    require(normalizer.back().kind != StepKind::kSplit, "a split in the normaliser");
  }
  while (pre_tokenizer.size() < splitting) pre_tokenizer.push_back(reader.step());
  if (version > 1) read_pieces(reader, *this);
  // Only there can its growth be told from the text itself.
  for (size_t i = 1; i < normalizer.size(); ++i) {
    require(normalizer[i].kind != StepKind::kMap, "a late character map");
  }
  for (const Step& step : pre_tokenizer)
    require(step.kind != StepKind::kMap, "a late character map");
  require(reader.ended(), "bytes after its end");
}

}  // namespace flashmem::text::tokenizing
