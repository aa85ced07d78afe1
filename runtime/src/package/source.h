// The bytes of a package: a range of a file, or memory. Reads are safe from any thread.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "base/file.h"
#include "base/format.h"
#include "flashmem.h"

namespace flashmem {

// Direct reads need their address, offset and length to be multiples of this.
constexpr uint64_t kBlockBytes = 4096;

class Source {
 public:
  static std::unique_ptr<Source> open(const flashmem_source& where);
  virtual ~Source() = default;

  const char* name() const { return name_.c_str(); }
  uint64_t size_bytes() const { return size_bytes_; }

  // Of the latest bulk read.
  virtual flashmem_read_route route() const { return FLASHMEM_READ_ROUTE_CACHED; }

  // A small read. The range must lie inside the source.
  virtual void read(uint64_t offset, uint64_t size_bytes, uint8_t* to) const = 0;

  // Starts a small read that will follow, so that the flash can work on many at once.
  virtual void expect(uint64_t /*offset*/, uint64_t /*size_bytes*/) const {}

  // A bulk read. `buffer` is aligned to a block, and one block longer than the size rounded up to
  // blocks. Returns where in it the bytes start.
  virtual const uint8_t* stream(uint64_t offset, uint64_t size_bytes, uint8_t* buffer) const {
    read(offset, size_bytes, buffer);
    return buffer;
  }

  // A bulk read that fills exactly `to`. What storage cannot deliver there passes through `buffer`,
  // which is as for stream().
  virtual void stream_to(uint64_t offset, uint64_t size_bytes, uint8_t* to,
                         uint8_t* /*buffer*/) const {
    read(offset, size_bytes, to);
  }

 protected:
  Source(std::string name, uint64_t size_bytes) : name_(std::move(name)), size_bytes_(size_bytes) {}

 private:
  std::string name_;
  uint64_t size_bytes_;
};

}  // namespace flashmem
