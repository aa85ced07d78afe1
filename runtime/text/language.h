// What a model's conversations share: its tables, its entries, and room to work on text.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "room.h"
#include "template.h"

namespace flashmem::text {

enum class Input : uint8_t { kIds, kStart, kTotal, kSampling, kSeen };
constexpr size_t kInputKinds = 5;

struct DecoderEntry {
  size_t index;
  std::vector<Input> inputs;
  size_t output_count;
};

// An attachment's bytes, which are empty if the package has none of that name.
class Attachment {
 public:
  Attachment(flashmem_model* model, std::string_view name);
  std::string_view bytes() const { return bytes_; }

 private:
  std::optional<Charge> charge_;
  std::string bytes_;
};

// Any number of threads may share one.
class Language {
 public:
  explicit Language(flashmem_model* loaded);

  bool has_tokenizer() const { return tokenizer_.has_value(); }
  bool has_template() const { return template_.has_value(); }
  // These two throw if the package has none.
  const Tokenizer& tokenizer() const;
  const Template& chat_template() const;

  // The entry `encode`. Throws if the model has no encoder.
  size_t encoder_entry() const;

  // Throws unless every id is in the vocabulary.
  void verify(const int32_t* ids, size_t count) const;

  // While it is held, this thread may use `room.work_bytes` of heap.
  std::unique_lock<std::mutex> take_work_room() const { return std::unique_lock(work_mutex_); }
  // Charges what encoding or decoding a text of this size needs beyond that.
  Charge widen_work_room(uint64_t text_bytes) const;
  // Says what a conversation takes, when the budget has no room for one.
  [[noreturn]] void refuse_conversation() const;

  flashmem_model* const model;
  const Layout layout;
  const Room room;
  const uint64_t identity, expert_pages;
  const DecoderEntry feed, prefill, decode, select;  // A chunk of one token needs no `prefill`.

 private:
  Charge charge_;
  Attachment tokenizer_table_, template_table_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<Template> template_;
  mutable std::mutex work_mutex_;
};

}  // namespace flashmem::text
