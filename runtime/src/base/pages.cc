#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

#include "base/format.h"

namespace flashmem {

void Unmapper::operator()(uint8_t* data) const { munmap(data, size_bytes); }

Pages map_pages(size_t size_bytes) {
  constexpr size_t kHugePageBytes = 2 << 20;
  size_bytes = round_up(size_bytes, getpagesize());
  void* wide = mmap(nullptr, size_bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (wide == MAP_FAILED) throw std::bad_alloc();
  const size_t lead = -reinterpret_cast<uintptr_t>(wide) % kHugePageBytes;
  uint8_t* data = static_cast<uint8_t*>(wide) + lead;
  if (lead != 0) munmap(wide, lead);
  munmap(data + size_bytes, kHugePageBytes - lead);
  madvise(data, size_bytes, MADV_HUGEPAGE);  // A refusal only costs time.
  std::memset(data, 0, size_bytes);
  return {data, {size_bytes}};
}

}  // namespace flashmem
