// What buffers and images take of a budget, which may be more than they hold.
#pragma once

#include <functional>

#include "package/program.h"

namespace flashmem {

struct Footprint {
  // What a package's own figures assume. For one with shaders that includes an allowance, since
  // Vulkan's drivers say how they pad and the budget is charged for it.
  static Footprint stated(const Program& program);

  // `is_slot` is false for what kernels write.
  std::function<uint64_t(const Extent& extent, bool is_slot)> size_of;
  uint64_t device_bytes;  // What the open device holds for itself.

  bool pads() const { return device_bytes != 0; }
  // The most that padding adds to any number of these in one buffer or image.
  uint64_t most_padding_bytes(const Extent& extent) const;
};

}  // namespace flashmem
