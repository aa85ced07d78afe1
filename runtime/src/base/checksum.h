// XXH64, the checksum of packages and of the kernel cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace flashmem {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packages are little-endian");

template <typename T>
T load_unaligned(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

uint64_t checksum(const void* data, size_t size_bytes, uint64_t seed = 0);

}  // namespace flashmem
