// A text as the inputs of an encoder: its token ids, and a mask that hides none of them.
#pragma once

#include <array>

#include "language.h"

namespace flashmem::text {

class TextInputs {
 public:
  // Throws if the encoder takes anything else, or fewer tokens.
  TextInputs(const Language& language, std::string_view text);
  TextInputs(const TextInputs&) = delete;
  TextInputs& operator=(const TextInputs&) = delete;

  // Points into this object.
  const flashmem_run_options& options() const { return options_; }

 private:
  std::array<uint64_t, 2> shape_{};
  std::array<const uint64_t*, 2> shapes_{shape_.data(), shape_.data()};
  std::array<std::vector<char>, 2> contents_;
  std::array<flashmem_buffer, 2> buffers_{};
  flashmem_run_options options_{};
};

}  // namespace flashmem::text
