// Turns a package's kernel sources into functions of one device.
#pragma once

#include "memory/ledger.h"
#include "memory/route.h"
#include "package/package.h"

namespace flashmem {

struct Kernels {
  std::vector<std::unique_ptr<Function>> functions;  // In the program's order.
  uint64_t compiled = 0;                             // How many the cache did not have.
};

// Fails unless the device can hold the package's buffers and images, and run its kernels.
void check_limits(const Package& package, const Device& device, const Route& route);

// `scratch` holds `program_bytes`; the rest of it is room for cached binaries.
Kernels build_kernels(const Package& package, std::string_view program_bytes, Device& device,
                      const std::string& cache_dir, Charge& scratch);

}  // namespace flashmem
