// The first bytes of a package, which say where its program is.
#pragma once

#include "package/source.h"

namespace flashmem {

constexpr uint64_t kLatestVersion = 2;

struct Header {
  uint64_t version;
  uint64_t program_offset;
  uint64_t program_bytes;
  uint64_t program_checksum;
};

Header read_header(const Source& source);
// The program's bytes, checked against their checksum.
std::string read_program_bytes(const Source& source, const Header& header);

}  // namespace flashmem
