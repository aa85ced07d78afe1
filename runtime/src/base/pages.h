// Ordinary memory in whole pages, which a direct read can fill and a device may import.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace flashmem {

struct Unmapper {
  void operator()(uint8_t* data) const;
  size_t size_bytes;
};
using Pages = std::unique_ptr<uint8_t, Unmapper>;

// Huge pages are used where they lie wholly inside, so it takes no more than its size.
Pages map_pages(size_t size_bytes);

}  // namespace flashmem
