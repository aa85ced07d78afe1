#include "base/checksum.h"

#include <initializer_list>

namespace flashmem {
namespace {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87;
constexpr uint64_t kPrime2 = 0xC2B2AE3D27D4EB4F;
constexpr uint64_t kPrime3 = 0x165667B19E3779F9;
constexpr uint64_t kPrime4 = 0x85EBCA77C2B2AE63;
constexpr uint64_t kPrime5 = 0x27D4EB2F165667C5;

uint64_t rotate(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }

uint64_t absorb(uint64_t lane, uint64_t word) {
  return rotate(lane + word * kPrime2, 31) * kPrime1;
}

}  // namespace

uint64_t checksum(const void* data, size_t size_bytes, uint64_t seed) {
  const auto* at = static_cast<const uint8_t*>(data);
  size_t left = size_bytes;
  uint64_t hash = seed + kPrime5;
  if (left >= 32) {
    uint64_t a = seed + kPrime1 + kPrime2;
    uint64_t b = seed + kPrime2;
    uint64_t c = seed;
    uint64_t d = seed - kPrime1;
    for (; left >= 32; at += 32, left -= 32) {
      a = absorb(a, load_unaligned<uint64_t>(at));
      b = absorb(b, load_unaligned<uint64_t>(at + 8));
      c = absorb(c, load_unaligned<uint64_t>(at + 16));
      d = absorb(d, load_unaligned<uint64_t>(at + 24));
    }
    hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
    for (const uint64_t lane : {a, b, c, d}) hash = (hash ^ absorb(0, lane)) * kPrime1 + kPrime4;
  }
  hash += size_bytes;
  for (; left >= 8; at += 8, left -= 8) {
    hash = rotate(hash ^ absorb(0, load_unaligned<uint64_t>(at)), 27) * kPrime1 + kPrime4;
  }
  for (; left >= 4; at += 4, left -= 4) {
    hash = rotate(hash ^ load_unaligned<uint32_t>(at) * kPrime1, 23) * kPrime2 + kPrime3;
  }
  for (; left > 0; ++at, --left) hash = rotate(hash ^ *at * kPrime5, 11) * kPrime1;
  hash = (hash ^ hash >> 33) * kPrime2;
  hash = (hash ^ hash >> 29) * kPrime3;
  return hash ^ hash >> 32;
}

}  // namespace flashmem
