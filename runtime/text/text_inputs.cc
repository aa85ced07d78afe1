#include "text_inputs.h"

#include <cinttypes>
#include <cstring>

namespace flashmem::text {

TextInputs::TextInputs(const Language& language, std::string_view text) {
  flashmem_entry_info entry{};
  entry.struct_size = sizeof entry;
  check(flashmem_package_get_entry(flashmem_model_package(language.model), language.encoder_entry(),
                                   &entry));
  std::vector<int32_t> ids = language.tokenizer().encode(text);
  const auto& before = language.layout.start_tokens;
  const auto& after = language.layout.encoder.value().end_tokens;
  ids.insert(ids.begin(), before.begin(), before.end());
  ids.insert(ids.end(), after.begin(), after.end());
  shape_ = {1, ids.size()};
  for (size_t i = 0; i < entry.input_count; ++i) {
    const flashmem_tensor_info& input = entry.inputs[i];
    const std::string_view name = input.name, dtype = input.dtype;
    if (i >= buffers_.size() || (name != "input_ids" && name != "attention_mask") ||
        input.rank != 2 || (dtype != "int64" && dtype != "int32")) {
      fail(FLASHMEM_INVALID_ARGUMENT,
           "this model's encoder takes '%s', which a message cannot give; call `encode` with its "
           "inputs, and then `generate`",
           input.name);
    }
    if (ids.size() > input.shape[1]) {
      fail(FLASHMEM_INVALID_ARGUMENT,
           "the message has %zu tokens and the encoder takes %" PRIu64
           "; shorten it, or compile with a wider --shape input_ids=1x1..N",
           ids.size(), input.shape[1]);
    }
    const size_t width = dtype == "int64" ? 8 : 4;
    contents_[i].resize(width * ids.size());
    for (size_t at = 0; at < ids.size(); ++at) {
      const int64_t value = name == "input_ids" ? ids[at] : 1;
      std::memcpy(&contents_[i][at * width], &value, width);  // Its low bytes come first.
    }
    buffers_[i] = {contents_[i].data(), contents_[i].size()};
  }
  options_.inputs = buffers_.data();
  options_.input_count = entry.input_count;
  options_.input_shapes = shapes_.data();
}

}  // namespace flashmem::text
