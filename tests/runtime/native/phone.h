// Makes the forwarding library act as a phone's GPU: it reports and enforces that GPU's limits, and
// emulates images over buffers. Kernels still run on the real device.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <string_view>

#include "device/opencl/api.h"

namespace phone {

using namespace flashmem::cl;

constexpr Int kInvalidImageDescriptor = -39, kInvalidImageSize = -40, kInvalidGroupSize = -54;
constexpr Int kInvalidOperation = -59, kInvalidBufferSize = -61;

struct Gpu {
  std::string_view key;
  const char* name;
  size_t max_image_side;
  uint64_t max_allocation_bytes;
  size_t max_group_size;
  size_t kernel_group_size;  // What a kernel that needs many registers is left with.
  uint64_t local_bytes;
  Uint pitch_texels;
  const char* extensions;
  size_t max_view_texels;
};

// In the order of SpyState::phone, from 1.
constexpr std::array<Gpu, 2> kGpus{{
    {"adreno", "Emulated Adreno", 16384, 256 << 20, 1024, 256, 32 << 10, 64,
     "cl_khr_image2d_from_buffer cl_qcom_priority_hint", 1 << 27},
    {"mali", "Emulated Mali", 65536, 256 << 20, 384, 64, 32 << 10, 64,
     "cl_khr_image2d_from_buffer cl_khr_priority_hints cl_arm_import_memory_host", 1 << 16},
}};

struct Query {
  size_t size;
  void* value;
  size_t* returned;

  Int answer_bytes(const void* bytes, size_t count) const {
    if (returned) *returned = count;
    if (value) std::memcpy(value, bytes, std::min(size, count));
    return 0;
  }
  template <typename T>
  Int answer(T number) const {
    return answer_bytes(&number, sizeof number);
  }
  Int answer(const char* text) const { return answer_bytes(text, std::strlen(text) + 1); }
};

// Empty where the real device's answer stands. cl_khr_fp16 is left out: PoCL could not honour it.
inline std::optional<Int> describe(const Gpu& gpu, Uint what, const Query& query) {
  switch (what) {
    case kDeviceName:
      return query.answer(gpu.name);
    case kDeviceType:
      return query.answer(kGpu);
    case kExtensions:
      return query.answer(gpu.extensions);
    case kMaxImageWidth:
    case kMaxImageHeight:
      return query.answer(gpu.max_image_side);
    case kMaxViewTexels:
      return query.answer(gpu.max_view_texels);
    case kMaxAllocation:
      return query.answer(gpu.max_allocation_bytes);
    case kMaxGroupSize:
      return query.answer(gpu.max_group_size);
    case kLocalMemory:
      return query.answer(gpu.local_bytes);
    case kImagePitch:
      return query.answer(gpu.pitch_texels);
    case kUnifiedMemory:
      return query.answer(Uint{1});
    default:
      return std::nullopt;
  }
}

// The error that the GPU would give for an image. `buffer_bytes` is the size of the one it views.
inline Int judge_image(const Gpu& gpu, const ImageDescription& image, size_t texel_bytes,
                       size_t buffer_bytes) {
  if (std::max(image.width, image.height) > gpu.max_image_side ||
      image.width * image.height * texel_bytes > gpu.max_allocation_bytes) {
    return kInvalidImageSize;
  }
  if (!image.buffer) return image.row_pitch == 0 ? 0 : kInvalidImageDescriptor;
  const size_t pitch = image.row_pitch != 0 ? image.row_pitch : image.width * texel_bytes;
  // The emulation copies whole rows, so it has no place for padding, which a phone would allow.
  const bool valid = pitch % (gpu.pitch_texels * texel_bytes) == 0 &&
                     pitch == image.width * texel_bytes && pitch * image.height <= buffer_bytes;
  return valid ? 0 : kInvalidImageDescriptor;
}

}  // namespace phone
