// Draws a token, as a rule from the device's candidates alone.
#pragma once

#include <random>

#include "cache.h"

namespace flashmem::text {

// Only its constructor allocates. For one thread at a time.
class Sampler {
 public:
  Sampler(const Layout& layout, const Room& room);

  void configure(const Sampling& sampling, std::optional<uint64_t> seed);
  // The repetition penalty applies to the tokens of `text`, and to each that is added.
  void penalise_only(const Ids& text);
  void penalise(int32_t token);

  Selection& selection() { return selection_; }
  // From the selection, which the cache has just filled for a text that ends with `last`.
  int32_t draw(Cache& cache, int32_t last);
  // By the cache's own logits.
  int32_t likeliest_of(const Ids& tokens, Cache& cache);

  // The room's `scratch_bytes`, which are free between draws.
  void* scratch() { return choices_.data(); }

 private:
  struct Choice {
    float value;  // A penalised logit, and then its weight: its probability over the best's.
    int32_t token;

    // A tie goes to the lower token.
    static bool is_better(const Choice& a, const Choice& b) {
      return a.value != b.value ? a.value > b.value : a.token < b.token;
    }
  };
  struct Kept {
    size_t count;
    double weight;
  };

  double uniform();
  float weight_of(float logit) const;
  size_t top_k_of(size_t count) const;
  Kept kept_of(size_t count, double whole_weight) const;
  int32_t pick(size_t count, double point) const;
  bool is_suppressed(int32_t token) const;
  void read_choices(Cache& cache);
  void select_on_host(Cache& cache);
  Kept keep_from_all(Cache& cache);

  const std::optional<EncoderLayout>& encoder_;
  std::array<const Ids*, 2> suppressed_{};  // For this draw. Null stands for none.
  const size_t vocabulary_, candidates_;
  Sampling sampling_{};
  Selection selection_;
  std::vector<Choice> choices_;  // The candidates, best first, and then perhaps the other tokens.
  float best_logit_ = 0;
  std::mt19937_64 random_;  // The standard fixes its sequence, so a seed means the same anywhere.
};

}  // namespace flashmem::text
