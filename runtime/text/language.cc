#include "language.h"

#include <cinttypes>

namespace flashmem::text {
namespace {

constexpr std::array<std::string_view, kInputKinds> kInputNames = {"ids", "start", "total",
                                                                   "sampling", "seen"};

template <typename T, typename Getter, typename... Arguments>
T ask(Getter getter, flashmem_model* model, Arguments... arguments) {
  T result{};
  result.struct_size = sizeof result;
  check(getter(flashmem_model_package(model), arguments..., &result));
  return result;
}

Layout read_layout(flashmem_model* model) {
  const Attachment table(model, "decoder");
  if (table.bytes().empty()) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "this package is not a language model's; run it with tensors, or compile a GGUF file, a "
         "checkpoint's folder or hf:ORG/NAME");
  }
  return Layout(table.bytes());
}

size_t entry_index(flashmem_model* model, const char* name) {
  size_t index = 0;
  if (flashmem_package_find_entry(flashmem_model_package(model), name, nullptr, 0, &index) !=
      FLASHMEM_OK) {
    fail(FLASHMEM_BAD_PACKAGE, "the package has no entry named %s; compile it again", name);
  }
  return index;
}

DecoderEntry find_entry(flashmem_model* model, const char* name, size_t output_count) {
  DecoderEntry entry{entry_index(model, name), {}, output_count};
  const auto info = ask<flashmem_entry_info>(flashmem_package_get_entry, model, entry.index);
  bool known = info.input_count <= kInputKinds && info.output_count == output_count;
  for (size_t i = 0; known && i < info.input_count; ++i) {
    const auto* found = std::find(kInputNames.begin(), kInputNames.end(), info.inputs[i].name);
    known = found != kInputNames.end() && info.inputs[i].rank == 1;
    entry.inputs.push_back(static_cast<Input>(found - kInputNames.begin()));
  }
  if (!known) {
    fail(FLASHMEM_BAD_PACKAGE,
         "the package's entry %s is not one that this library can run; compile it again", name);
  }
  return entry;
}

}  // namespace

Attachment::Attachment(flashmem_model* model, std::string_view name) {
  const uint64_t count = ask<flashmem_package_info>(flashmem_package_get_info, model).attachments;
  for (size_t i = 0; i < count; ++i) {
    const auto info = ask<flashmem_attachment_info>(flashmem_package_get_attachment, model, i);
    if (info.name != name) continue;
    charge_.emplace(model, info.size_bytes);
    bytes_.resize(info.size_bytes);
    check(flashmem_model_read_attachment(model, i, bytes_.data(), bytes_.size()));
    return;
  }
}

Language::Language(flashmem_model* loaded)
    : model(loaded),
      layout(read_layout(model)),
      room(layout),
      identity(ask<flashmem_package_info>(flashmem_package_get_info, model).identity),
      expert_pages(ask<flashmem_package_info>(flashmem_package_get_info, model).expert_pages),
      feed(find_entry(model, "feed", 0)),
      prefill(find_entry(model, layout.chunk > 1 ? "prefill" : "feed", 0)),
      decode(find_entry(model, "decode", 1)),
      select(find_entry(model, "select", 1)),
      charge_(model, room.work_bytes + Room::kRecordBytes),
      tokenizer_table_(model, "tokenizer"),
      template_table_(model, "template") {
  if (tokenizer_table_.bytes().empty()) return;
  tokenizer_.emplace(tokenizer_table_.bytes());
  if (!template_table_.bytes().empty()) template_.emplace(template_table_.bytes());
}

const Tokenizer& Language::tokenizer() const {
  if (!tokenizer_) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "this package has no tokenizer; give token ids to `feed` and take them from `generate`, "
         "or compile a model that comes with its tokenizer");
  }
  return *tokenizer_;
}

const Template& Language::chat_template() const {
  tokenizer();
  if (!template_) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "this package has no chat template; continue a text with `feed` and `generate`, or "
         "compile the model's instruct version");
  }
  return *template_;
}

size_t Language::encoder_entry() const {
  if (!layout.encoder) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "this model has no encoder; give it a message with `reply`, or tokens with `feed`");
  }
  return entry_index(model, "encode");
}

void Language::verify(const int32_t* ids, size_t count) const {
  for (size_t i = 0; i < count; ++i) {
    if (ids[i] < 0 || static_cast<size_t>(ids[i]) >= layout.vocabulary) {
      fail(FLASHMEM_INVALID_ARGUMENT,
           "token id %" PRId32 ", at index %zu, is outside the vocabulary; give ids from 0 to %zu",
           ids[i], i, layout.vocabulary - 1);
    }
  }
}

void Language::refuse_conversation() const {
  constexpr uint64_t kBufferRecordBytes = 256, kVulkanPaddingBytes = (64 << 10) + 256;
  const auto info = ask<flashmem_package_info>(flashmem_package_get_info, model);
  const uint64_t each_bytes =
      kBufferRecordBytes + (info.apis & FLASHMEM_API_VULKAN ? kVulkanPaddingBytes : 0);
  const uint64_t size_bytes =
      info.state_bytes + each_bytes * layout.spans.size() + room.conversation_bytes;
  fail(FLASHMEM_BUDGET_TOO_SMALL,
       "the budget has no room for another conversation, which takes %" PRIu64
       " KiB with its cache; close one, raise the budget by that much, or compile with a smaller "
       "--max-length",
       (size_bytes + 1023) / 1024);
}

Charge Language::widen_work_room(uint64_t text_bytes) const {
  try {
    return {model, std::max(Room::work_for(text_bytes), room.work_bytes) - room.work_bytes};
  } catch (const Error& error) {
    if (error.status() != FLASHMEM_BUDGET_TOO_SMALL) throw;
    fail(error.status(),
         "a text of %" PRIu64 " bytes has no room in the budget, and one of %" PRIu64
         " always has; shorten it (%s)",
         text_bytes, room.text_bytes, error.what());
  }
}

}  // namespace flashmem::text
