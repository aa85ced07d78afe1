// The exception that carries a status and a message up to the C API.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>

#include "flashmem.h"

namespace flashmem {

class Error : public std::runtime_error {
 public:
  Error(flashmem_status status, const char* message)
      : std::runtime_error(message), status_(status) {}
  flashmem_status status() const { return status_; }

 private:
  flashmem_status status_;
};

[[noreturn]] void fail(flashmem_status status, const char* format, ...)
    __attribute__((format(printf, 2, 3)));

// A size for a message, such as "20.5 MiB".
class SizeText {
 public:
  // With `upwards`, the text is never less than the size, so that it can be given as a budget.
  explicit SizeText(uint64_t size_bytes, bool upwards = false);
  const char* c_str() const { return text_.data(); }

 private:
  std::array<char, 32> text_{};
};

}  // namespace flashmem
