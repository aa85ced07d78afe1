#include "device/vulkan/storage.h"

#include <algorithm>

#include "base/error.h"
#include "base/pages.h"

namespace flashmem::vk {
namespace {

// A shared block is a quarter of all that has been shared before it, within these bounds.
constexpr uint64_t kLeastBlockBytes = 8 << 20, kMostBlockBytes = 64 << 20;
// What a Storage and its Block take of the heap.
constexpr uint64_t kRecordBytes = 256;
constexpr std::array<uint32_t, 5> kFormats{0, kFormatR32g32b32a32Sfloat, kFormatR16g16b16a16Sfloat,
                                           kFormatR8g8b8a8Unorm, kFormatR32g32b32a32Uint};

[[noreturn]] void fail_to_map(const Offer& offer) {
  fail(FLASHMEM_UNSUPPORTED,
       "%s has no such memory that the host can write; choose the copy route for uploads",
       offer.info.name);
}

}  // namespace

struct Block {
  Pages imported{nullptr, {}};
  Handle memory;
  uint8_t* data = nullptr;
  uint32_t type = 0;
  uint64_t size_bytes = 0;
  uint64_t used_bytes = 0;
};
static_assert(sizeof(Storage) + sizeof(Block) + 64 <= kRecordBytes + kMemoryRecordBytes);

Storage::~Storage() {
  if (laid_out_on) laid_out_on->settle(laid_out);
}

std::unique_ptr<Storage> Allocator::describe(const Extent& extent, Use use,
                                             MemoryRequirements& needs, bool is_imported) const {
  const Api& vk = context_.vk;
  const Offer& offer = context_.offer;
  const uint32_t families[] = {offer.compute.first, offer.transfer.first};
  const auto share = [&](auto& info) {
    info.sharingMode = families[0] == families[1] ? 0 : kSharingModeConcurrent;
    info.queueFamilyIndexCount = 2;
    info.pQueueFamilyIndices = families;
  };
  auto storage = std::make_unique<Storage>();
  storage->serial = context_.new_serial();
  storage->format = extent.format;
  storage->is_host_memory = offer.info.type == FLASHMEM_DEVICE_CPU;
  storage->width_texels = extent.width_texels;
  if (extent.format == Format::kBuffer) {
    const ExternalMemoryBufferCreateInfo external;
    BufferCreateInfo info;
    info.pNext = is_imported ? &external : nullptr;
    info.size = round_up(extent.size_bytes, 16);  // Kernels read whole words, four at a time.
    info.usage = kBufferUsageTransferSrc | kBufferUsageTransferDst | kBufferUsageStorageBuffer |
                 (use == Use::kReadWrite ? kBufferUsageUniformTexelBuffer : 0);
    share(info);
    storage->object = context_.make(vk.CreateBuffer, info, vk.DestroyBuffer, "create a buffer");
    vk.GetBufferMemoryRequirements(context_.device, storage->object.get(), &needs);
    return storage;
  }
  ImageCreateInfo info;
  info.format = kFormats[static_cast<size_t>(extent.format)];
  info.extent = {extent.width_texels, static_cast<uint32_t>(extent.rows()), 1};
  info.usage = kImageUsageSampled | (use == Use::kReadWrite ? kImageUsageStorage : 0) |
               (use == Use::kUploaded ? kImageUsageTransferDst : 0);
  share(info);
  if (use == Use::kMapped) {
    FormatProperties offered{};
    vk.GetPhysicalDeviceFormatProperties(offer.physical, info.format, &offered);
    if (!(offered.linearTilingFeatures & kFormatFeatureSampledImage)) fail_to_map(offer);
    info.tiling = kImageTilingLinear;
  }
  storage->object = context_.make(vk.CreateImage, info, vk.DestroyImage, "create an image");
  vk.GetImageMemoryRequirements(context_.device, storage->object.get(), &needs);
  if (use == Use::kMapped) {
    const ImageSubresource whole;
    SubresourceLayout layout{};
    vk.GetImageSubresourceLayout(context_.device, storage->object.get(), &whole, &layout);
    if (layout.offset != 0 || layout.rowPitch != extent.row_bytes()) fail_to_map(offer);
  }
  return storage;
}

std::unique_ptr<Storage> Allocator::view(const Storage& buffer, const Extent& row) const {
  const Api& vk = context_.vk;
  auto storage = std::make_unique<Storage>();
  storage->serial = context_.new_serial();
  storage->viewed = &buffer;
  BufferViewCreateInfo info;
  info.buffer = buffer.object.get();
  info.format = kFormats[static_cast<size_t>(row.format)];
  info.range = row.size_bytes;
  storage->view = context_.make(vk.CreateBufferView, info, vk.DestroyBufferView, "view a buffer");
  return storage;
}

uint64_t Allocator::size_of(const Extent& extent, Use use) const {
  MemoryRequirements needs{};
  describe(extent, use, needs);
  return round_up(needs.size, std::max<uint64_t>(needs.alignment, 4096)) + kRecordBytes;
}

uint32_t Allocator::choose_type(uint32_t allowed, Flags needed, Flags wanted) const {
  for (const Flags more : {wanted, wanted & ~kMemoryPropertyDeviceLocal, Flags{0}}) {
    if (const int type = context_.offer.memory_type(allowed, needed | more); type >= 0) return type;
  }
  fail_to_map(context_.offer);
}

std::shared_ptr<Block> Allocator::allocate(uint64_t size_bytes, uint32_t type,
                                           bool is_mapped) const {
  const Api& vk = context_.vk;
  auto block = std::make_shared<Block>();
  MemoryAllocateInfo info;
  info.allocationSize = block->size_bytes = size_bytes;
  info.memoryTypeIndex = block->type = type;
  block->memory = context_.make(vk.AllocateMemory, info, vk.FreeMemory, "allocate memory");
  if (is_mapped) {
    check(vk.MapMemory(context_.device, block->memory.get(), 0, kWholeSize, 0,
                       reinterpret_cast<void**>(&block->data)),
          "map memory");
  }
  return block;
}

// Null if the driver will not take it.
std::shared_ptr<Block> Allocator::import(const MemoryRequirements& needs) const {
  const Api& vk = context_.vk;
  auto block = std::make_shared<Block>();
  block->imported = map_pages(needs.size);
  uint8_t* data = block->data = block->imported.get();
  ImportMemoryHostPointerInfoEXT pointer;
  pointer.pHostPointer = data;
  MemoryHostPointerPropertiesEXT types;
  if (reinterpret_cast<uintptr_t>(data) % context_.offer.import_alignment != 0 ||
      vk.GetMemoryHostPointerPropertiesEXT(context_.device, pointer.handleType, data, &types)) {
    return nullptr;
  }
  const int type =
      context_.offer.memory_type(types.memoryTypeBits & needs.memoryTypeBits, kHostMemory);
  MemoryAllocateInfo info;
  info.pNext = &pointer;
  info.allocationSize = needs.size;
  info.memoryTypeIndex = type;
  Object memory = 0;
  if (type < 0 || vk.AllocateMemory(context_.device, &info, nullptr, &memory)) return nullptr;
  block->memory = {context_.device, memory, vk.FreeMemory};
  return block;
}

void Allocator::bind(Storage& storage, std::shared_ptr<Block> block, uint64_t offset) const {
  const Api& vk = context_.vk;
  const bool is_buffer = storage.format == Format::kBuffer;
  storage.data = block->data ? block->data + offset : nullptr;
  storage.block = std::move(block);
  check((is_buffer ? vk.BindBufferMemory : vk.BindImageMemory)(
            context_.device, storage.object.get(), storage.block->memory.get(), offset),
        "bind memory");
  if (is_buffer) return;
  ImageViewCreateInfo info;
  info.image = storage.object.get();
  info.format = kFormats[static_cast<size_t>(storage.format)];
  storage.view = context_.make(vk.CreateImageView, info, vk.DestroyImageView, "view an image");
}

std::unique_ptr<Storage> Allocator::make(const Extent& extent, Use use) {
  MemoryRequirements needs{};
  std::unique_ptr<Storage> storage = describe(extent, use, needs);
  const bool is_mapped = use == Use::kMapped;
  const uint32_t type =
      choose_type(needs.memoryTypeBits, is_mapped ? kHostMemory : 0,
                  kMemoryPropertyDeviceLocal | (is_mapped ? kMemoryPropertyHostCached : 0));
  Lock lock(mutex_);
  if (!may_share_ || use == Use::kReadWrite || needs.size > kMostBlockBytes / 4) {
    lock.unlock();
    bind(*storage, allocate(needs.size, type, is_mapped), 0);
    return storage;
  }
  std::shared_ptr<Block> block = open_.lock();
  if (!block) shared_bytes_ = 0;
  const uint64_t step = std::max(needs.alignment, context_.offer.limits.bufferImageGranularity);
  if (!block || block->type != type || (block->data != nullptr) != is_mapped ||
      round_up(block->used_bytes, step) + needs.size > block->size_bytes) {
    const uint64_t wanted = std::clamp(shared_bytes_ / 4, kLeastBlockBytes, kMostBlockBytes);
    open_ = block = allocate(round_up(wanted, round_up(needs.size, step)), type, is_mapped);
  }
  const uint64_t offset = round_up(block->used_bytes, step);
  block->used_bytes = offset + needs.size;
  shared_bytes_ += needs.size;
  bind(*storage, std::move(block), offset);
  return storage;
}

std::unique_ptr<Storage> Allocator::make_for_host(uint64_t size_bytes, bool for_files) const {
  const uint64_t step = context_.offer.import_alignment;
  const Extent extent = Extent::buffer(size_bytes);
  MemoryRequirements needs{};
  std::unique_ptr<Storage> storage;
  std::shared_ptr<Block> block;
  if (for_files && step != 0) {
    storage = describe(extent, Use::kMapped, needs, true);
    if (needs.size % step == 0) block = import(needs);
  }
  if (!block) {
    storage = describe(extent, Use::kMapped, needs);
    const uint32_t type = choose_type(needs.memoryTypeBits, kHostMemory, kMemoryPropertyHostCached);
    block = allocate(needs.size, type, true);
  }
  bind(*storage, std::move(block), 0);
  return storage;
}

bool Allocator::share_blocks(bool may_share) {
  const Lock lock(mutex_);
  may_share_ = may_share;
  return !may_share && std::exchange(shared_bytes_, 0) != 0;
}

}  // namespace flashmem::vk
