#include "layout.h"

#include <cinttypes>
#include <cstring>

#include "error.h"

namespace flashmem::text {
namespace {

constexpr uint64_t kVersion = 2;  // Version 1 has no encoder.
constexpr uint64_t kMostTokens = 1 << 24;
constexpr uint64_t kMostBytes = uint64_t{1} << 39;  // So that no span's size can overflow.

[[noreturn]] void damaged(const char* what) {
  fail(FLASHMEM_BAD_PACKAGE, "the package's decoder table is damaged (%s); compile it again", what);
}

class Words {
 public:
  explicit Words(std::string_view table) : rest_(table) {}

  template <typename T = uint64_t>
  T next() {
    T value;
    if (rest_.size() < sizeof value) damaged("it ends early");
    std::memcpy(&value, rest_.data(), sizeof value);
    rest_.remove_prefix(sizeof value);
    return value;
  }

  uint64_t within(const char* what, uint64_t least, uint64_t most) {
    const uint64_t value = next();
    if (value < least || value > most) damaged(what);
    return value;
  }

  size_t count(const char* what, size_t least, size_t item_bytes) {
    return within(what, least, rest_.size() / item_bytes);
  }

 private:
  std::string_view rest_;
};

std::vector<Span> read_spans(Words& words, size_t max_length) {
  std::vector<Span> spans(words.count("spans", 1, sizeof(Span)));
  uint64_t state_bytes = 0;
  for (Span& span : spans) {
    span = {words.within("a span's buffer", 0, kMostTokens),
            words.within("a span's offset", 0, kMostBytes),
            words.within("a span's token_bytes", 1, kMostBytes),
            words.within("a span's tokens", 1, kMostTokens)};
    state_bytes += span.live_bytes(max_length);
    if (state_bytes > kMostBytes) damaged("the spans' sizes");
  }
  return spans;
}

std::vector<int32_t> read_tokens(Words& words, size_t least, size_t vocabulary) {
  std::vector<int32_t> tokens(words.count("a count of tokens", least, sizeof(uint64_t)));
  for (int32_t& token : tokens) token = words.within("a token", 0, vocabulary - 1);
  return tokens;
}

EncoderLayout read_encoder(Words& words, size_t max_length, size_t vocabulary) {
  EncoderLayout encoder{read_spans(words, 1), {}, {}, {}, {}};
  encoder.opening.resize(words.count("the opening", 1, 2 * sizeof(uint64_t)));
  for (auto& choices : encoder.opening) choices = read_tokens(words, 1, vocabulary);
  if (encoder.opening.size() >= max_length || encoder.opening[0].size() > 1) damaged("the opening");
  for (auto* tokens : {&encoder.suppressed, &encoder.suppressed_first, &encoder.end_tokens}) {
    *tokens = read_tokens(words, 0, vocabulary);
  }
  return encoder;
}

void require(bool holds, const char* name, double value, const char* range) {
  if (!holds) fail(FLASHMEM_INVALID_ARGUMENT, "%s cannot be %g; give %s", name, value, range);
}

}  // namespace

// Each test is written so that a NaN fails it.
void verify(const Sampling& sampling) {
  const auto& [temperature, top_k, top_p, min_p, penalty] = sampling;
  require(temperature >= 0 && temperature <= 1e6, "temperature", temperature,
          "0 for the likeliest token, or a positive number such as 0.7");
  require(top_p >= 0 && top_p <= 1, "top_p", top_p, "a number from 0 to 1, where 1 keeps all");
  require(min_p >= 0 && min_p <= 1, "min_p", min_p, "a number from 0 to 1, where 0 keeps all");
  require(penalty >= 1e-6 && penalty <= 1e6, "repetition_penalty", penalty,
          "1 for none, or a positive number such as 1.1");
}

Layout::Layout(std::string_view table) {
  Words words(table);
  const uint64_t version = words.next();
  if (version == 0 || version > kVersion) {
    fail(FLASHMEM_BAD_PACKAGE,
         "the package's decoder table has version %" PRIu64 ", and this library reads %" PRIu64
         "; update the library, or compile the model again",
         version, kVersion);
  }
  vocabulary = words.within("vocabulary", 1, kMostTokens);
  max_length = words.within("max_length", 1, kMostTokens);
  chunk = words.within("chunk", 1, kMostTokens);
  candidates = words.within("candidates", 1, vocabulary);
  rewindable_tokens = words.within("rewindable_tokens", 0, kMostTokens);
  switch_length = words.within("switch_length", 0, kMostTokens);
  spans = read_spans(words, max_length);
  if (spans[0].tokens != 1 || spans[0].token_bytes < vocabulary * sizeof(float)) damaged("logits");
  stop_tokens = read_tokens(words, 0, vocabulary);
  start_tokens = read_tokens(words, 0, vocabulary);
  sampling = {words.next<double>(), words.next(), words.next<double>(), words.next<double>(),
              words.next<double>()};
  try {
    verify(sampling);
  } catch (const Error& error) {
    damaged(error.what());
  }
  if (version > 1) encoder = read_encoder(words, max_length, vocabulary);
}

}  // namespace flashmem::text
