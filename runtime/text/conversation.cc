#include "conversation.h"

#include <cinttypes>
#include <limits>

#include "../src/base/sync.h"
#include "saving.h"
#include "text_inputs.h"
#include "utf8.h"

namespace flashmem::text {
namespace {

constexpr size_t kMostStopTokens = 1024;

std::string_view as_text(const char* what, std::string_view bytes) {
  if (!is_utf8(bytes)) fail(FLASHMEM_INVALID_ARGUMENT, "%s is not UTF-8; convert it", what);
  return bytes;
}

TemplateValue template_value(const flashmem_template_value& given) {
  if (!given.name || given.type > FLASHMEM_VALUE_TEXT ||
      (given.type == FLASHMEM_VALUE_TEXT && !given.text)) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "a template's value lacks its name, type or text; see flashmem_text.h");
  }
  TemplateValue each{std::string(as_text("a value's name", given.name)), {}};
  if (given.type == FLASHMEM_VALUE_BOOLEAN) each.value = given.integer != 0;
  if (given.type == FLASHMEM_VALUE_INTEGER) each.value = given.integer;
  if (given.type == FLASHMEM_VALUE_REAL) each.value = given.real;
  if (given.type == FLASHMEM_VALUE_TEXT) each.value = std::string(as_text(given.name, given.text));
  return each;
}

Sampling sampling_of(const flashmem_generation& given) {
  return {given.temperature, given.top_k, given.top_p == 0 ? 1 : given.top_p, given.min_p,
          given.repetition_penalty == 0 ? 1 : given.repetition_penalty};
}

}  // namespace

flashmem_generation default_generation(const Layout& layout) {
  flashmem_generation generation{};
  generation.struct_size = sizeof generation;
  generation.temperature = layout.sampling.temperature;
  generation.top_k = layout.sampling.top_k;
  generation.top_p = std::max(layout.sampling.top_p, std::numeric_limits<double>::min());
  generation.min_p = layout.sampling.min_p;
  generation.repetition_penalty = layout.sampling.repetition_penalty;
  return generation;
}

Conversation::Conversation(std::shared_ptr<const Language> language,
                           const flashmem_conversation_options& options, Interruption& interruption)
    : language_(std::move(language)),
      interruption_(interruption),
      charge_(language_->model, language_->room.conversation_bytes),
      cache_(*language_, options.priority, interruption),
      sampler_(language_->layout, language_->room) {
  take_settings(options);
  transcript_.ids.reserve(language_->layout.max_length);
  prompt_.ids.reserve(language_->layout.max_length);
  if (language_->has_tokenizer()) detokenizer_.emplace(language_->tokenizer(), true);
}

void Conversation::take_settings(const flashmem_conversation_options& options) {
  const std::string_view system = options.system ? options.system : "";
  const auto require_room = [&](uint64_t size_bytes) {
    if (size_bytes <= language_->room.history_bytes / 2) return;
    fail(FLASHMEM_INVALID_ARGUMENT,
         "the system prompt and the template's values are too long for a cache of %zu tokens; "
         "shorten them, or compile with a larger --max-length",
         language_->layout.max_length);
  };
  require_room(system.size());
  if (options.system) transcript_.system = as_text("the system prompt", system);
  for (size_t i = 0; i < options.value_count; ++i) {
    transcript_.values.push_back(template_value(options.values[i]));
    require_room(transcript_.settings_bytes());
  }
}

flashmem_conversation_info Conversation::info() const {
  flashmem_conversation_info info = info_;
  info.length = transcript_.ids.size();
  info.turns = transcript_.turns.size();
  return info;
}

void Conversation::encode(const flashmem_run_options& inputs) {
  interruption_.cancelled = false;
  const Clock::time_point began = Clock::now();
  cache_.encode(inputs);
  rewind(0);
  info_ = {0, 0, 0, info_.dropped_turns, 0, ms_since(began), 0, 0, 0, 0};
}

void Conversation::encode_text(std::string_view text) {
  const auto work_room = language_->take_work_room();
  const Charge more = language_->widen_work_room(language_->tokenizer().working_size(text));
  const TextInputs inputs(*language_, text);
  encode(inputs.options());
}

// Leaves the opening in the prompt. Returns how many tokens it ran to choose it.
size_t Conversation::run_opening() {
  size_t tokens = 0;
  prompt_.ids.clear();
  for (const Ids& choices : language_->layout.encoder.value().opening) {
    if (choices.size() > 1) tokens += cache_.advance(prompt_.ids, sampler_.selection(), false);
    prompt_.ids.push_back(choices.size() > 1 ? sampler_.likeliest_of(choices, cache_) : choices[0]);
  }
  sampler_.penalise_only(prompt_.ids);
  return tokens;
}

void Conversation::feed(const int32_t* ids, size_t count, float* logits) {
  Ids& text = transcript_.ids;
  const size_t before = text.size(), max_length = language_->layout.max_length;
  if (count > max_length - before) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "%zu more tokens do not fit a cache that holds %zu of its %zu; feed fewer, rewind, or "
         "compile with a larger --max-length",
         count, before, max_length);
  }
  if (before + count == 0) {
    fail(FLASHMEM_INVALID_ARGUMENT, "there are no tokens to feed; give at least one");
  }
  language_->verify(ids, count);
  end(FLASHMEM_END_CANCELLED);
  interruption_.cancelled = false;
  const Clock::time_point began = Clock::now();
  text.insert(text.end(), ids, ids + count);
  try {
    const size_t tokens = cache_.advance(text, sampler_.selection(), false);
    // The caller's own signal may have come during the last run, which then finished.
    if (interruption_.poll()) fail(FLASHMEM_CANCELLED, "the call was cancelled");
    if (logits) cache_.read_logits(logits);
    info_ = {0, 0, 0, info_.dropped_turns, tokens, ms_since(began), 0, 0, 0, 0};
  } catch (...) {
    text.resize(before);
    throw;
  }
}

void Conversation::rewind(uint64_t length) {
  transcript_.rewind(*language_, length);
  end(FLASHMEM_END_CANCELLED);
  cache_.keep_start_of(transcript_.ids);
}

void Conversation::save(const char* path) {
  cache_.keep_start_of(transcript_.ids);
  text::save(path, *language_, transcript_, cache_, sampler_.scratch());
}

void Conversation::restore(const char* path) {
  text::restore(path, *language_, transcript_, cache_, sampler_.scratch());
  end(FLASHMEM_END_CANCELLED);
}

flashmem_generation Conversation::verified(const flashmem_generation* given) const {
  flashmem_generation generation = given ? *given : default_generation(language_->layout);
  verify(sampling_of(generation));
  if (generation.max_tokens == 0) generation.max_tokens = std::numeric_limits<size_t>::max();
  if (!generation.stop_tokens) {
    generation.stop_tokens = language_->layout.stop_tokens.data();
    generation.stop_token_count = language_->layout.stop_tokens.size();
  }
  if (generation.stop_token_count > kMostStopTokens) {
    fail(FLASHMEM_INVALID_ARGUMENT, "there are %zu stop tokens; give at most %zu",
         generation.stop_token_count, kMostStopTokens);
  }
  language_->verify(generation.stop_tokens, generation.stop_token_count);
  return generation;
}

void Conversation::reply(std::string_view user, const flashmem_generation* given) {
  const flashmem_generation generation = verified(given);
  if (language_->layout.encoder) {
    encode_text(as_text("the message", user));
    return begin(generation, false);
  }
  end(FLASHMEM_END_CANCELLED);
  interruption_.cancelled = false;
  transcript_.prompt_for(*language_, as_text("the message", user),
                         std::min<uint64_t>(generation.max_tokens, SIZE_MAX), prompt_);
  begin(generation, true);
}

void Conversation::generate(const flashmem_generation* given) {
  const flashmem_generation generation = verified(given);
  cache_.require_encoded();
  if (ids().empty() && !language_->layout.encoder) {
    fail(FLASHMEM_INVALID_ARGUMENT, "the conversation is empty; feed at least one token first");
  }
  if (ids().size() == language_->layout.max_length) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "the cache is full, with %zu tokens; rewind, or compile with a larger --max-length",
         ids().size());
  }
  end(FLASHMEM_END_CANCELLED);
  interruption_.cancelled = false;
  begin(generation, false);
}

void Conversation::begin(const flashmem_generation& generation, bool is_reply) {
  stop_tokens_.assign(generation.stop_tokens, generation.stop_tokens + generation.stop_token_count);
  sampler_.configure(sampling_of(generation),
                     generation.has_seed ? std::optional(generation.seed) : std::nullopt);
  sampler_.penalise_only(is_reply ? prompt_.ids : ids());
  if (detokenizer_) detokenizer_->reset(is_reply || ids().empty());
  max_tokens_ = generation.max_tokens;
  info_ = {0, 0, 0, info_.dropped_turns, 0, 0, 0, 0, 0, FLASHMEM_END_NONE};
  is_reply_ = has_prompt_ = is_reply;
  is_generating_ = true;
}

flashmem_step Conversation::next() {
  try {
    return is_generating_ ? step() : end(FLASHMEM_END_CANCELLED);
  } catch (const Error& error) {
    const flashmem_step last = end(FLASHMEM_END_CANCELLED);
    if (error.status() == FLASHMEM_CANCELLED) return last;
    throw;
  } catch (...) {
    end(FLASHMEM_END_CANCELLED);
    throw;
  }
}

flashmem_step Conversation::step() {
  if (info_.new_tokens == max_tokens_) return end(FLASHMEM_END_MAX_TOKENS);
  if (interruption_.is_set()) return end(FLASHMEM_END_CANCELLED);
  const Clock::time_point began = Clock::now();
  if (!has_prompt_ && ids().size() == language_->layout.max_length) {
    const size_t wanted = std::min<uint64_t>(max_tokens_ - info_.new_tokens, SIZE_MAX);
    has_prompt_ = is_reply_ && transcript_.prompt_with_room(*language_, wanted, prompt_);
    if (!has_prompt_) return end(FLASHMEM_END_FULL);
    sampler_.penalise_only(prompt_.ids);
  }
  const bool opens = !has_prompt_ && ids().empty();
  const Ids& text = has_prompt_ || opens ? prompt_.ids : ids();
  size_t tokens = opens ? run_opening() : 0;
  tokens += cache_.advance(text, sampler_.selection(), true);
  if (interruption_.is_set()) return end(FLASHMEM_END_CANCELLED);
  const int32_t token = sampler_.draw(cache_, text.back());
  if (opens) transcript_.ids = text;
  if (has_prompt_) {
    transcript_.accept(prompt_);
    info_.dropped_turns += prompt_.dropped_turns;
    has_prompt_ = false;
  }
  if (info_.new_tokens == 0) {
    info_.prompt_tokens = tokens;
    info_.prompt_ms = ms_since(began);
  } else {
    ++info_.decode_tokens;
    info_.decode_ms += ms_since(began);
  }
  if (std::find(stop_tokens_.begin(), stop_tokens_.end(), token) != stop_tokens_.end()) {
    return end(FLASHMEM_END_STOP);
  }
  transcript_.ids.push_back(token);
  sampler_.penalise(token);
  ++info_.new_tokens;
  const std::string_view piece = detokenizer_ ? detokenizer_->push(token) : "";
  return {0, token, FLASHMEM_END_NONE, piece.data(), piece.size()};
}

flashmem_step Conversation::end(flashmem_end reason) {
  std::string_view piece = "";
  if (is_generating_) {
    info_.end = reason;
    if (detokenizer_) piece = finish_whole(*detokenizer_);
  }
  is_generating_ = has_prompt_ = false;
  prompt_.new_turn.reset();
  return {0, -1,
          static_cast<uint32_t>(info_.end == FLASHMEM_END_NONE ? uint64_t{reason} : info_.end),
          piece.data(), piece.size()};
}

}  // namespace flashmem::text
