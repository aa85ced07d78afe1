#include "cache.h"

namespace flashmem::text {
namespace {

flashmem_state* create_state(flashmem_model* model) {
  flashmem_state* state = nullptr;
  check(flashmem_state_create(model, &state));
  return state;
}

}  // namespace

Cache::Cache(const Language& language, int64_t priority, Interruption& interruption)
    : language_(language),
      priority_(priority),
      interruption_(interruption),
      state_(create_state(language.model), flashmem_state_release) {
  ids_.reserve(language.layout.max_length);
}

void Cache::cut(size_t length) {
  if (length == ids_.size()) return;
  ids_.resize(ids_.size() <= language_.layout.rewindable_tokens ? length : 0);
  has_logits_ = false;
}

flashmem_run_options Cache::options_for(size_t entry, bool is_interruptible) const {
  flashmem_run_options options{};
  options.struct_size = sizeof options;
  options.entry = entry;
  options.priority = priority_;
  options.state = state_.get();
  if (is_interruptible) {
    options.user = &interruption_;
    options.interrupted = [](void* user) -> int {
      return static_cast<Interruption*>(user)->poll();
    };
  }
  return options;
}

void Cache::encode(const flashmem_run_options& given) {
  flashmem_run_options options = options_for(language_.encoder_entry(), true);
  options.inputs = given.inputs;
  options.input_count = given.input_count;
  options.input_shapes = given.input_shapes;
  check(flashmem_package_get_output_shapes(flashmem_model_package(language_.model), &options));
  cut(0);
  is_encoded_ = false;
  check(flashmem_run(language_.model, &options));
  is_encoded_ = true;
}

void Cache::require_encoded() const {
  if (language_.layout.encoder && !is_encoded_) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "this model has an encoder, which has not run; call `encode` with its inputs first");
  }
}

void Cache::keep_start_of(const Ids& text) {
  // The usual case, for which `equal` is much faster than `mismatch`.
  if (ids_.size() <= text.size() && std::equal(ids_.begin(), ids_.end(), text.begin())) return;
  cut(std::mismatch(ids_.begin(), ids_.end(), text.begin(), text.end()).first - ids_.begin());
}

size_t Cache::advance(const Ids& text, Selection& selection, bool selects) {
  const Layout& layout = language_.layout;
  require_encoded();
  keep_start_of(text);
  const bool is_switched = layout.switch_length > 0 && text.size() > layout.switch_length;
  if (is_switched != is_switched_) cut(0);
  is_switched_ = is_switched;
  if (ids_.size() == text.size() && !has_logits_) cut(text.size() - 1);

  const size_t missing = text.size() - ids_.size();
  for (size_t left = missing; left > 0; left = text.size() - ids_.size()) {
    if (left < missing && interruption_.poll()) fail(FLASHMEM_CANCELLED, "the call was cancelled");
    if (left == 1) {
      run(language_.decode, text, 1, selection);
      return missing;
    }
    run(left > layout.chunk ? language_.feed : language_.prefill, text,
        std::min(left, layout.chunk), selection);
  }
  if (selects) run(language_.select, text, 0, selection);
  return missing;
}

void Cache::run(const DecoderEntry& entry, const Ids& text, size_t count, Selection& selection) {
  const size_t held = ids_.size();
  auto start = static_cast<int32_t>(held), total = static_cast<int32_t>(text.size());
  // In the order of `Input`. Every element has 4 bytes.
  const std::array<void*, kInputKinds> data = {const_cast<int32_t*>(text.data() + held), &start,
                                               &total, selection.sampling.data(),
                                               selection.seen.data()};
  const std::array<uint64_t, kInputKinds> sizes = {count, 1, 1, 2, selection.seen.size()};
  std::array<flashmem_buffer, kInputKinds> inputs{};
  std::array<const uint64_t*, kInputKinds> shapes{};
  for (size_t i = 0; i < entry.inputs.size(); ++i) {
    const auto kind = static_cast<size_t>(entry.inputs[i]);
    inputs[i] = {data[kind], 4 * sizes[kind]};
    shapes[i] = &sizes[kind];
  }
  const flashmem_buffer output = {selection.candidates.data(), 4 * selection.candidates.size()};

  const bool failure_spoils = count > 0 && held + count > language_.layout.rewindable_tokens;
  // Finishing one token costs less than feeding the whole text again.
  flashmem_run_options options = options_for(entry.index, !failure_spoils || count > 1);
  options.inputs = inputs.data();
  options.input_count = entry.inputs.size();
  options.input_shapes = shapes.data();
  options.outputs = &output;
  options.output_count = entry.output_count;
  if (count > 0) has_logits_ = false;
  const flashmem_status status = flashmem_run(language_.model, &options);
  if (status != FLASHMEM_OK && failure_spoils) ids_.clear();
  check(status);
  ids_.insert(ids_.end(), text.begin() + held, text.begin() + held + count);
  has_logits_ = &entry != &language_.feed;
}

void Cache::read(const Span& span, uint64_t offset, void* to, uint64_t size_bytes) {
  check(flashmem_state_read(state_.get(), span.buffer, span.offset_bytes + offset, to, size_bytes));
}

void Cache::read_logits(float* to) {
  read(language_.layout.spans[0], 0, to, language_.layout.vocabulary * sizeof(float));
}

void Cache::write(const Span& span, uint64_t offset, const void* from, uint64_t size_bytes) {
  cut(0);
  is_encoded_ = false;
  check(flashmem_state_write(state_.get(), span.buffer, span.offset_bytes + offset, from,
                             size_bytes));
}

void Cache::adopt(const Ids& text, Progress progress) {
  ids_.assign(text.begin(), text.begin() + progress.length);
  has_logits_ = progress.has_logits;
  is_switched_ = progress.is_switched;
  is_encoded_ = progress.is_encoded;
}

}  // namespace flashmem::text
