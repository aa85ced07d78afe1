// The exception that Python turns into flashmem.Error.
#pragma once

#include <tvm/ffi/error.h>

#include "../text/utf8.h"

namespace flashmem {

// A driver's log or a path may hold anything; a message must be text.
[[noreturn]] inline void refuse(std::string_view raw) {
  std::string message(raw);
  for (size_t at = 0; at < message.size();) {
    if (!text::next_character(message, at)) message[at] = '?';
  }
  throw tvm::ffi::Error("FlashMemError", message, "");
}

}  // namespace flashmem
