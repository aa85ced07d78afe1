// flashmem_text.h over the classes of this folder. No exception leaves this file.
#include <cstring>

#include "conversation.h"

using flashmem::text::Conversation;

struct flashmem_text {
  std::shared_ptr<const flashmem::text::Language> language;
};

struct flashmem_conversation {
  flashmem::text::Interruption interruption;
  std::mutex mutex;  // Guards `open`.
  std::optional<Conversation> open;
  std::mutex info_mutex;  // Guards `info`. Taken inside `mutex`.
  flashmem_conversation_info info{};
};

namespace {

thread_local std::array<char, 2048> last_text_error;

flashmem_status report_text_error(flashmem_status status, const char* message) {
  std::snprintf(last_text_error.data(), last_text_error.size(), "%s", message);
  return status;
}

template <typename Body>
flashmem_status catching(Body body) noexcept {
  try {
    body();
    return FLASHMEM_OK;
  } catch (const flashmem::text::Error& error) {
    return report_text_error(error.status(), error.what());
  } catch (const std::exception&) {
    return report_text_error(FLASHMEM_OUT_OF_MEMORY,
                             "the host is out of memory; free some, or lower the budget");
  }
}

// An array of no elements may be null.
template <typename T>
T* needed(T* pointer, size_t count = 1) {
  if (!pointer && count > 0) {
    flashmem::text::fail(FLASHMEM_INVALID_ARGUMENT,
                         "a required pointer is NULL; see flashmem_text.h");
  }
  return pointer;
}

// The caller's struct may be older, and shorter, or newer and longer.
template <typename T>
size_t common_size(const T* theirs) {
  if (needed(theirs)->struct_size < sizeof(size_t)) {
    flashmem::text::fail(FLASHMEM_INVALID_ARGUMENT,
                         "a struct_size is not set; set it to the struct's sizeof");
  }
  return std::min(theirs->struct_size, sizeof(T));
}

template <typename T>
T copy_in(const T* theirs) {
  T ours{};
  if (theirs) std::memcpy(&ours, theirs, common_size(theirs));
  return ours;
}

template <typename T>
void copy_out(T ours, T* theirs) {
  ours.struct_size = common_size(theirs);
  std::memcpy(theirs, &ours, ours.struct_size);
}

template <typename Sequence, typename T>
void copy_what_fits(const Sequence& from, T* to, size_t capacity, size_t* size) {
  std::copy_n(from.begin(), std::min(from.size(), capacity), needed(to, capacity));
  *needed(size) = from.size();
}

void require_open(const flashmem_conversation& handle) {
  if (handle.interruption.closed) {
    flashmem::text::fail(FLASHMEM_CLOSED,
                         "the conversation is closed; make another, or restore it into another");
  }
}

template <typename Body>
flashmem_status in_turn(flashmem_conversation* handle, Body body) noexcept {
  return catching([&] {
    const std::lock_guard lock(needed(handle)->mutex);
    require_open(*handle);
    Conversation& conversation = handle->open.value();
    const flashmem_status status = catching([&] { body(conversation); });
    const std::lock_guard info_lock(handle->info_mutex);
    handle->info = conversation.info();
    if (status != FLASHMEM_OK) throw flashmem::text::Error(status, last_text_error.data());
  });
}

}  // namespace

const char* flashmem_text_last_error(void) { return last_text_error.data(); }

flashmem_status flashmem_text_open(flashmem_model* model, flashmem_text** text) {
  return catching([&] {
    *needed(text) = nullptr;
    *text = new flashmem_text{std::make_shared<flashmem::text::Language>(needed(model))};
  });
}

void flashmem_text_release(flashmem_text* text) { delete text; }

flashmem_status flashmem_text_get_info(const flashmem_text* text, flashmem_text_info* info) {
  return catching([&] {
    const auto& language = *needed(text)->language;
    const auto& layout = language.layout;
    copy_out({0, layout.vocabulary, layout.max_length, language.has_tokenizer(),
              language.has_template(), layout.stop_tokens.data(), layout.stop_tokens.size(),
              layout.start_tokens.data(), layout.start_tokens.size(), layout.encoder.has_value()},
             info);
  });
}

flashmem_status flashmem_text_get_defaults(const flashmem_text* text,
                                           flashmem_generation* generation) {
  return catching(
      [&] { copy_out(default_generation(needed(text)->language->layout), generation); });
}

flashmem_status flashmem_text_encode(flashmem_text* text, const char* utf8, size_t size_bytes,
                                     int32_t* ids, size_t capacity, size_t* count) {
  return catching([&] {
    const auto& language = *needed(text)->language;
    const auto& tokenizer = language.tokenizer();
    const auto work_room = language.take_work_room();
    const std::string_view given(needed(utf8, size_bytes), size_bytes);
    const auto more = language.widen_work_room(tokenizer.working_size(given));
    copy_what_fits(tokenizer.encode(given), ids, capacity, count);
  });
}

flashmem_status flashmem_text_decode(flashmem_text* text, const int32_t* ids, size_t count,
                                     int skip_special, char* utf8, size_t capacity,
                                     size_t* size_bytes) {
  return catching([&] {
    const auto& language = *needed(text)->language;
    const auto& tokenizer = language.tokenizer();
    language.verify(needed(ids, count), count);
    const auto work_room = language.take_work_room();
    const auto more = language.widen_work_room(count);
    copy_what_fits(tokenizer.decode(ids, count, skip_special != 0), utf8, capacity, size_bytes);
  });
}

flashmem_status flashmem_conversation_create(flashmem_text* text,
                                             const flashmem_conversation_options* options,
                                             flashmem_conversation** conversation) {
  return catching([&] {
    *needed(conversation) = nullptr;
    const flashmem_conversation_options ours = copy_in(options);
    needed(ours.values, ours.value_count);
    auto handle = std::make_unique<flashmem_conversation>();
    handle->interruption.interrupted = ours.interrupted;
    handle->interruption.user = ours.user;
    try {
      handle->open.emplace(needed(text)->language, ours, handle->interruption);
    } catch (const flashmem::text::Error& error) {
      if (error.status() == FLASHMEM_BUDGET_TOO_SMALL) text->language->refuse_conversation();
      throw;
    }
    *conversation = handle.release();
  });
}

void flashmem_conversation_close(flashmem_conversation* conversation) {
  if (!conversation) return;
  conversation->interruption.closed = true;
  const std::lock_guard lock(conversation->mutex);
  conversation->open.reset();
}

void flashmem_conversation_release(flashmem_conversation* conversation) {
  flashmem_conversation_close(conversation);
  delete conversation;
}

void flashmem_conversation_cancel(flashmem_conversation* conversation) {
  if (conversation) conversation->interruption.cancelled = true;
}

flashmem_status flashmem_conversation_get_info(flashmem_conversation* conversation,
                                               flashmem_conversation_info* info) {
  return catching([&] {
    const std::lock_guard lock(needed(conversation)->info_mutex);
    copy_out(conversation->info, info);
  });
}

flashmem_status flashmem_conversation_get_tokens(flashmem_conversation* conversation, int32_t* ids,
                                                 size_t capacity, size_t* count) {
  return in_turn(conversation,
                 [&](Conversation& open) { copy_what_fits(open.ids(), ids, capacity, count); });
}

flashmem_status flashmem_conversation_encode(flashmem_conversation* conversation,
                                             const flashmem_run_options* inputs) {
  return in_turn(conversation, [&](Conversation& open) {
    const flashmem_run_options ours = copy_in(needed(inputs));
    needed(ours.inputs);
    open.encode(ours);
  });
}

flashmem_status flashmem_conversation_feed(flashmem_conversation* conversation, const int32_t* ids,
                                           size_t count, float* logits) {
  return in_turn(conversation,
                 [&](Conversation& open) { open.feed(needed(ids, count), count, logits); });
}

flashmem_status flashmem_conversation_rewind(flashmem_conversation* conversation, uint64_t length) {
  return in_turn(conversation, [&](Conversation& open) { open.rewind(length); });
}

flashmem_status flashmem_conversation_save(flashmem_conversation* conversation, const char* path) {
  return in_turn(conversation, [&](Conversation& open) { open.save(needed(path)); });
}

flashmem_status flashmem_conversation_restore(flashmem_conversation* conversation,
                                              const char* path) {
  return in_turn(conversation, [&](Conversation& open) { open.restore(needed(path)); });
}

flashmem_status flashmem_conversation_reply(flashmem_conversation* conversation, const char* utf8,
                                            size_t size_bytes,
                                            const flashmem_generation* generation) {
  return in_turn(conversation, [&](Conversation& open) {
    const flashmem_generation ours = copy_in(generation);
    open.reply({needed(utf8, size_bytes), size_bytes}, generation ? &ours : nullptr);
  });
}

flashmem_status flashmem_conversation_generate(flashmem_conversation* conversation,
                                               const flashmem_generation* generation) {
  return in_turn(conversation, [&](Conversation& open) {
    const flashmem_generation ours = copy_in(generation);
    open.generate(generation ? &ours : nullptr);
  });
}

flashmem_status flashmem_conversation_next(flashmem_conversation* conversation,
                                           flashmem_step* step) {
  return in_turn(conversation, [&](Conversation& open) {
    common_size(step);  // Before a token is added that the caller could not be given.
    copy_out(open.next(), step);
  });
}
