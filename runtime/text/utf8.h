// Characters to UTF-8 and back.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace flashmem::text {

inline std::string utf8_of(char32_t point) {
  const int following = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  const uint32_t lead = following == 0 ? 0 : 0xFF80 >> following;
  std::string bytes(1, static_cast<char>(lead | point >> 6 * following));
  for (int i = following - 1; i >= 0; --i) bytes += static_cast<char>(0x80 | (point >> 6 * i) % 64);
  return bytes;
}

// The character at `offset`, which moves past it. None, unless it is in its shortest form and no
// surrogate.
inline std::optional<char32_t> next_character(std::string_view bytes, size_t& offset) {
  const auto lead = static_cast<uint8_t>(bytes[offset]);
  const size_t size = lead < 0x80 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  const std::string_view given = bytes.substr(offset, size);
  char32_t point = size == 1 ? lead : lead & 0x7F >> size;
  for (const char byte : given.substr(1)) point = point << 6 | (byte & 0x3F);
  if (point > 0x10FFFF || (point >= 0xD800 && point < 0xE000) || utf8_of(point) != given) return {};
  offset += size;
  return point;
}

inline bool is_utf8(std::string_view bytes) {
  for (size_t at = 0; at < bytes.size();) {
    if (!next_character(bytes, at)) return false;
  }
  return true;
}

}  // namespace flashmem::text
