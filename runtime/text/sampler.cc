#include "sampler.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "base/checksum.h"

namespace flashmem::text {
namespace {

constexpr double kLeastTemperature = 1e-20;  // So that its reciprocal is a finite float.
constexpr float kLeftOut = -std::numeric_limits<float>::infinity();

[[noreturn]] void not_finite() {
  fail(FLASHMEM_DEVICE_ERROR,
       "the model's logits are not finite; compile it with --cache fp32, or check its weights");
}

bool holds(const Ids& tokens, int32_t token) {
  return std::find(tokens.begin(), tokens.end(), token) != tokens.end();
}

}  // namespace

Sampler::Sampler(const Layout& layout, const Room& room)
    : encoder_(layout.encoder),
      vocabulary_(layout.vocabulary),
      candidates_(layout.candidates),
      choices_(room.scratch_bytes / sizeof(Choice)) {
  selection_.seen.reserve((vocabulary_ + 31) / 32);
  selection_.candidates.resize(2 * candidates_ + 1);
}

void Sampler::configure(const Sampling& sampling, std::optional<uint64_t> seed) {
  sampling_ = sampling;
  if (sampling_.temperature < kLeastTemperature) sampling_.temperature = 0;
  if (sampling_.top_k == 0 || sampling_.top_k > vocabulary_) sampling_.top_k = vocabulary_;
  selection_.sampling = {
      sampling_.temperature > 0 ? static_cast<float>(1 / sampling.temperature) : 1,
      static_cast<float>(sampling.repetition_penalty)};
  if (!seed) {
    std::random_device device;
    seed = uint64_t{device()} << 32 | device();
  }
  random_.seed(*seed);
}

void Sampler::penalise_only(const Ids& text) {
  selection_.seen.assign(sampling_.repetition_penalty == 1 ? 0 : (vocabulary_ + 31) / 32, 0);
  for (const int32_t token : text) penalise(token);
}

void Sampler::penalise(int32_t token) {
  if (!selection_.seen.empty()) selection_.seen[token / 32] |= 1U << token % 32;
}

double Sampler::uniform() { return static_cast<double>(random_() >> 11) * 0x1p-53; }

float Sampler::weight_of(float logit) const {
  return std::exp((logit - best_logit_) * selection_.sampling[0]);
}

// Like transformers, top-k keeps all that tie with the last.
size_t Sampler::top_k_of(size_t count) const {
  size_t kept = sampling_.top_k;
  while (kept < count && choices_[kept].value == choices_[kept - 1].value) ++kept;
  return kept;
}

// What top-p and min-p keep of the first choices, if top-k has left `whole_weight`.
Sampler::Kept Sampler::kept_of(size_t count, double whole_weight) const {
  Kept kept{1, choices_[0].value};
  for (; kept.count < count; ++kept.count) {
    const float weight = choices_[kept.count].value;
    if (weight < sampling_.min_p) break;
    if (sampling_.top_p < 1 && kept.weight >= sampling_.top_p * whole_weight) break;
    kept.weight += weight;
  }
  return kept;
}

int32_t Sampler::pick(size_t count, double point) const {
  size_t last = 0;
  for (size_t i = 0; i < count && point >= 0; ++i) {
    if (choices_[i].value > 0) last = i;
    point -= choices_[i].value;
  }
  return choices_[last].token;
}

int32_t Sampler::draw(Cache& cache, int32_t last) {
  const int32_t* answer = selection_.candidates.data();
  if (encoder_) {
    const bool is_first = std::any_of(encoder_->opening.begin(), encoder_->opening.end(),
                                      [&](const Ids& tokens) { return holds(tokens, last); });
    suppressed_ = {&encoder_->suppressed, is_first ? &encoder_->suppressed_first : nullptr};
    const bool has_any = !encoder_->suppressed.empty() || !encoder_->suppressed_first.empty();
    if (sampling_.temperature > 0 ? has_any : is_suppressed(answer[0])) select_on_host(cache);
  }
  best_logit_ = load_unaligned<float>(answer + candidates_);
  const double total_weight = load_unaligned<float>(answer + 2 * candidates_);
  if (!std::isfinite(best_logit_) || !std::isfinite(total_weight)) not_finite();
  double weight = 0;
  for (size_t i = 0; i < candidates_; ++i) {
    if (answer[i] < 0 || static_cast<size_t>(answer[i]) >= vocabulary_) not_finite();
    if (sampling_.temperature == 0) return answer[0];
    choices_[i] = {load_unaligned<float>(answer + candidates_ + i), answer[i]};
  }
  const bool holds_top_k = sampling_.top_k <= candidates_;
  const size_t count = holds_top_k ? top_k_of(candidates_) : candidates_;
  for (size_t i = 0; i < count; ++i) weight += choices_[i].value = weight_of(choices_[i].value);

  // The weight that top-k leaves lies between these two.
  const double most = holds_top_k ? weight : std::max(weight, total_weight);
  const double least = sampling_.top_k == vocabulary_ ? most : weight;
  const Kept surely = kept_of(count, least);
  if (holds_top_k || (surely.count < count && surely.count == kept_of(count, most).count)) {
    return pick(surely.count, uniform() * surely.weight);
  }

  // Rejection sampling: draw from all tokens, and again only if that one is not kept. Most draws
  // then fall among the candidates, and need not know how far the kept tokens go.
  const double point = uniform() * most;
  if (point < surely.weight) return pick(surely.count, point);
  const Kept kept = keep_from_all(cache);
  return pick(kept.count, point < kept.weight ? point : uniform() * kept.weight);
}

int32_t Sampler::likeliest_of(const Ids& tokens, Cache& cache) {
  cache.read_logits(static_cast<float*>(scratch()));
  const auto logit = [&](int32_t token) {
    return load_unaligned<float>(static_cast<char*>(scratch()) + token * sizeof(float));
  };
  return *std::max_element(tokens.begin(), tokens.end(),
                           [&](int32_t a, int32_t b) { return logit(a) < logit(b); });
}

bool Sampler::is_suppressed(int32_t token) const {
  return std::any_of(suppressed_.begin(), suppressed_.end(),
                     [&](const Ids* tokens) { return tokens && holds(*tokens, token); });
}

// Gives each token its penalised logit.
void Sampler::read_choices(Cache& cache) {
  // The logits go in the scratch's second half, and each is read before a choice overwrites it.
  char* const logits = static_cast<char*>(scratch()) + vocabulary_ * sizeof(float);
  cache.read_logits(reinterpret_cast<float*>(logits));
  const float penalty = selection_.sampling[1];
  for (size_t token = 0; token < vocabulary_; ++token) {
    auto logit = load_unaligned<float>(logits + token * sizeof(float));
    if (!selection_.seen.empty() && (selection_.seen[token / 32] >> token % 32 & 1) != 0) {
      logit = logit > 0 ? logit / penalty : logit * penalty;
    }
    if (std::isnan(logit)) not_finite();
    choices_[token] = {logit, static_cast<int32_t>(token)};
  }
  for (const Ids* tokens : suppressed_) {
    for (size_t i = 0; tokens && i < tokens->size(); ++i) choices_[(*tokens)[i]].value = kLeftOut;
  }
}

// The device knows of no suppressed token, so this makes the selection again without them.
void Sampler::select_on_host(Cache& cache) {
  read_choices(cache);
  const auto first = choices_.begin();
  std::partial_sort(first, first + candidates_, first + vocabulary_, Choice::is_better);
  best_logit_ = first->value;
  double whole_weight = 0;
  for (size_t i = 0; i < vocabulary_; ++i) whole_weight += weight_of(choices_[i].value);
  int32_t* answer = selection_.candidates.data();
  for (size_t i = 0; i < candidates_; ++i) {
    answer[i] = choices_[i].token;
    std::memcpy(answer + candidates_ + i, &choices_[i].value, sizeof(float));
  }
  const auto narrow = static_cast<float>(whole_weight);
  std::memcpy(answer + 2 * candidates_, &narrow, sizeof narrow);
}

// Puts the other tokens after the candidates, and sorts no more of them than it must.
Sampler::Kept Sampler::keep_from_all(Cache& cache) {
  const int32_t* answer = selection_.candidates.data();
  read_choices(cache);
  for (size_t i = 0; i < candidates_; ++i) choices_[answer[i]].value = kLeftOut;
  const auto first = choices_.begin(), rest = first + candidates_;
  const auto remove_below = [](auto begin, auto end, double bound) {
    return std::remove_if(begin, end, [&](const Choice& choice) { return choice.value < bound; });
  };
  auto end = remove_below(first, first + vocabulary_, std::numeric_limits<float>::lowest());
  end = std::min(end, first + (vocabulary_ - candidates_));
  std::move_backward(first, end, end + candidates_);
  end += candidates_;
  for (size_t i = 0; i < candidates_; ++i) {
    choices_[i] = {load_unaligned<float>(answer + candidates_ + i), answer[i]};
  }

  const bool has_top_k = sampling_.top_k < static_cast<size_t>(end - first);
  if (has_top_k) {
    const auto last = first + (sampling_.top_k - 1);
    std::nth_element(rest, last, end, Choice::is_better);
    end = remove_below(last + 1, end, last->value);
  }
  double whole_weight = 0;
  for (auto each = first; each != end; ++each) whole_weight += each->value = weight_of(each->value);
  // Tokens below this weigh less, all together, than top-p leaves out.
  const double negligible = (1 - sampling_.top_p) * whole_weight / (end - first);
  end = remove_below(rest, end, std::max(sampling_.min_p, negligible));
  if (has_top_k || sampling_.top_p < 1) std::sort(rest, end, Choice::is_better);
  return kept_of(end - first, whole_weight);
}

}  // namespace flashmem::text
