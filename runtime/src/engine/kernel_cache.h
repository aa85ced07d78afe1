// Compiled kernels on disk. Nothing that happens to the folder can cost more than time.
//
// Kernels are compiled in batches but looked up singly, so that models share them: `KEY.kernel`
// names a `CHECKSUM.binary` that contains the kernel. Both are checked when read.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "device/device.h"
#include "memory/ledger.h"

namespace flashmem {

// `chosen` if not null, else the environment's choice. Empty means no cache.
std::string kernel_cache_dir(const char* chosen);

// Safe from any thread, except that only one at a time may call load().
class KernelCache {
 public:
  // One binary at a time is read into `scratch`, above `held_bytes`. A larger one is mapped.
  KernelCache(Device& device, const std::string& dir, std::string_view prelude, Charge& scratch,
              uint64_t held_bytes);

  uint64_t key(const KernelCode& kernel) const;
  // The checksum of a binary with this kernel in it.
  std::optional<uint64_t> find(uint64_t key) const;
  // Null if the binary is missing or damaged. Fails if the driver does not take it.
  std::unique_ptr<Binary> load(uint64_t binary_checksum);
  void store(const Binary& binary, const std::vector<uint64_t>& keys);

 private:
  std::string path(uint64_t number, const char* suffix) const;

  Device& device_;
  const std::string& dir_;
  uint64_t seed_;
  uint64_t held_bytes_;
  Charge& scratch_;  // Only load() uses it.
};

}  // namespace flashmem
