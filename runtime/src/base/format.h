// How device memory is arranged: as a buffer, or as a 2D RGBA image with this channel type.
#pragma once

#include <cstdint>

namespace flashmem {

enum class Format : uint8_t { kBuffer, kFloat32, kFloat16, kUnorm8, kUint32 };

// A buffer can be viewed as texels of the first formats after its own.
constexpr uint32_t kViewFormats = 2;

// For a buffer, 1.
constexpr uint64_t row_bytes(Format format, uint32_t width_texels) {
  constexpr uint64_t kTexelBytes[] = {0, 16, 8, 4, 16};
  return format == Format::kBuffer ? 1 : width_texels * kTexelBytes[static_cast<int>(format)];
}

// The format and size of a buffer or an image.
struct Extent {
  Format format;
  uint32_t width_texels;
  uint64_t size_bytes;

  static Extent buffer(uint64_t size_bytes) { return {Format::kBuffer, 0, size_bytes}; }
  uint64_t row_bytes() const { return flashmem::row_bytes(format, width_texels); }
  uint64_t rows() const { return size_bytes / row_bytes(); }
  bool operator==(const Extent& other) const {
    return format == other.format && width_texels == other.width_texels &&
           size_bytes == other.size_bytes;
  }
};

// What an engine on Vulkan holds for its commands, and to copy inputs and outputs through.
constexpr uint64_t kVulkanDeviceBytes = 832 << 10;

constexpr uint64_t round_up(uint64_t value, uint64_t step) {
  return (value + step - 1) / step * step;
}

}  // namespace flashmem
