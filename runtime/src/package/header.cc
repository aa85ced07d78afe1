#include "package/header.h"

#include <algorithm>
#include <array>
#include <cinttypes>

#include "base/checksum.h"
#include "base/error.h"
#include "package/program.h"

namespace flashmem {
namespace {

constexpr uint64_t kMaxProgramBytes = 256 << 20;

}  // namespace

Header read_header(const Source& source) {
  std::array<uint8_t, 56> bytes{};
  const uint64_t present = std::min<uint64_t>(bytes.size(), source.size_bytes());
  source.read(0, present, bytes.data());
  const auto field = [&](size_t offset) { return load_unaligned<uint64_t>(&bytes[offset]); };
  if (std::memcmp(bytes.data(), "FLASHMEM", 8) != 0) {
    fail(FLASHMEM_BAD_PACKAGE, "%s is not a FlashMem package; make one with `flashmem compile`",
         source.name());
  }
  if (present == bytes.size()) {
    if (field(8) == 0 || field(8) > kLatestVersion) {
      fail(FLASHMEM_BAD_PACKAGE,
           "%s has format version %" PRIu64 " and this release reads versions 1 to %" PRIu64
           "; upgrade FlashMem, or compile the model again",
           source.name(), field(8), kLatestVersion);
    }
    if (checksum(bytes.data(), 48) != field(48)) {
      fail_damaged(source.name(), "the header fails its checksum at byte", 48);
    }
  }
  const uint64_t size_bytes = field(16);
  if (present < bytes.size() || source.size_bytes() < size_bytes) {
    fail(FLASHMEM_BAD_PACKAGE,
         "%s is truncated: it ends after %" PRIu64 " bytes; copy or compile it again",
         source.name(), source.size_bytes());
  }
  const Header header{field(8), field(24), field(32), field(40)};
  if (header.program_offset < kAlignmentBytes || header.program_offset > size_bytes ||
      header.program_bytes > std::min(size_bytes - header.program_offset, kMaxProgramBytes)) {
    fail_damaged(source.name(), "the program does not fit at offset", header.program_offset);
  }
  return header;
}

std::string read_program_bytes(const Source& source, const Header& header) {
  std::string bytes(header.program_bytes, '\0');
  source.read(header.program_offset, bytes.size(), reinterpret_cast<uint8_t*>(bytes.data()));
  if (checksum(bytes.data(), bytes.size()) != header.program_checksum) {
    fail_damaged(source.name(), "the program fails its checksum at offset", header.program_offset);
  }
  return bytes;
}

}  // namespace flashmem
