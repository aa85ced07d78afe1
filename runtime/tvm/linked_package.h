// Finds the package of an exported library in that library's file, or beside it.
#pragma once

#include <cstdint>
#include <string>

#include "../bindings/refuse.h"
#include "../src/base/file.h"

namespace flashmem {

// What an exported library records about its package.
struct PackageLink {
  std::string symbol;     // Marks the package's first byte, or with a side file only the library.
  std::string header;     // The package's first bytes, whose checksums tell it from others.
  std::string side_file;  // Where the side file was written; empty if the package is linked in.
  uint64_t size_bytes = 0;
};

struct OpenPackage {
  Descriptor file;
  uint64_t offset = 0;
};

// No file unless `link`'s package is in `path` at `offset`.
OpenPackage open_package_at(const PackageLink& link, const std::string& path, uint64_t offset);

// TVM does not tell a module which library it comes from, so this searches those that are loaded.
// The package is never touched through the library's mapping, and so takes no memory.
OpenPackage find_package(const PackageLink& link);

}  // namespace flashmem
