#include "base/error.h"

#include <cinttypes>
#include <cstdarg>
#include <cstdio>

namespace flashmem {

void fail(flashmem_status status, const char* format, ...) {
  std::array<char, 2048> message{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message.data(), message.size(), format, arguments);
  va_end(arguments);
  throw Error(status, message.data());
}

SizeText::SizeText(uint64_t size_bytes, bool upwards) {
  if (size_bytes < 1024) {
    std::snprintf(text_.data(), text_.size(), "%" PRIu64 " bytes", size_bytes);
    return;
  }
  // Integer arithmetic, because an app's locale may print a decimal comma.
  const uint64_t unit = size_bytes < (1 << 20) ? 1 << 10 : 1 << 20;
  const uint64_t tenths =
      size_bytes / unit * 10 + (size_bytes % unit * 10 + (upwards ? unit - 1 : unit / 2)) / unit;
  const char* name = unit == 1 << 10 ? "KiB" : "MiB";
  if (tenths % 10 == 0) {
    std::snprintf(text_.data(), text_.size(), "%" PRIu64 " %s", tenths / 10, name);
  } else {
    std::snprintf(text_.data(), text_.size(), "%" PRIu64 ".%d %s", tenths / 10,
                  static_cast<int>(tenths % 10), name);
  }
}

}  // namespace flashmem
