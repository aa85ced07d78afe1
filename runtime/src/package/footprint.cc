#include "package/footprint.h"

#include <algorithm>

namespace flashmem {
namespace {

// GPUs store an image in tiles, which are smaller for a low one.
constexpr uint64_t kLeastTileRows = 16, kMostTileRows = 128, kTileTexels = 64;
constexpr uint64_t kStepBytes = 64 << 10, kRecordBytes = 256;

uint64_t with_allowance(const Extent& extent, bool /*is_slot*/) {
  uint64_t size_bytes = extent.size_bytes;
  if (extent.format != Format::kBuffer) {
    uint64_t tile_rows = kLeastTileRows;
    while (tile_rows < std::min(extent.rows(), kMostTileRows)) tile_rows *= 2;
    size_bytes = round_up(extent.rows(), tile_rows) *
                 row_bytes(extent.format, round_up(extent.width_texels, kTileTexels));
  }
  return round_up(size_bytes, kStepBytes) + kRecordBytes;
}

}  // namespace

uint64_t Footprint::most_padding_bytes(const Extent& extent) const {
  return std::max(kMostTileRows * extent.row_bytes() + kStepBytes + kRecordBytes,
                  size_of(extent, true) - extent.size_bytes);
}

Footprint Footprint::stated(const Program& program) {
  if (program.apis() & FLASHMEM_API_VULKAN) return {with_allowance, kVulkanDeviceBytes};
  return {[](const Extent& extent, bool) { return extent.size_bytes; }, 0};
}

}  // namespace flashmem
