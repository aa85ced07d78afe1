// A package's "decoder" table: what the library must know of the compiled decoder.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace flashmem::text {

// A part of the state.
struct Span {
  uint64_t buffer;
  uint64_t offset_bytes;
  uint64_t token_bytes;
  uint64_t tokens;

  uint64_t live_bytes(uint64_t length) const { return std::min(length, tokens) * token_bytes; }
};

struct Sampling {
  double temperature;  // 0 takes the best token.
  uint64_t top_k;      // 0: no limit.
  double top_p;
  double min_p;
  double repetition_penalty;
};

// Throws, naming the setting, unless each is in its range.
void verify(const Sampling& sampling);

// What a model with an encoder adds to its table.
struct EncoderLayout {
  std::vector<Span> spans;  // What the encoder leaves in the state. They are live whole.
  // The tokens that begin a generation from nothing. Of each list, the likeliest is taken.
  std::vector<std::vector<int32_t>> opening;
  std::vector<int32_t> suppressed;
  std::vector<int32_t> suppressed_first;  // Only right after a token of the opening.
  std::vector<int32_t> end_tokens;        // They follow a text for the encoder.
};

struct Layout {
  // Verifies the table against itself. The core checks each span's place when it is used.
  explicit Layout(std::string_view table);

  size_t vocabulary;
  size_t max_length;
  size_t chunk;
  size_t candidates;
  size_t rewindable_tokens;
  size_t switch_length;
  std::vector<Span> spans;  // The first holds the logits.
  std::vector<int32_t> stop_tokens;
  std::vector<int32_t> start_tokens;
  Sampling sampling;  // The model's own.
  std::optional<EncoderLayout> encoder;
};

}  // namespace flashmem::text
