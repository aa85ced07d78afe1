// Buffers and images, and the blocks of memory that they lie in.
#pragma once

#include "device/vulkan/context.h"

namespace flashmem::vk {

struct Block;

struct Storage final : Memory {
  ~Storage() override;
  bool is_ordinary() const override { return is_host_memory; }
  static const Storage& of(const Memory& memory) { return static_cast<const Storage&>(memory); }

  std::shared_ptr<Block> block;
  Handle object;  // The buffer or the image.
  Handle view;    // Of an image, or of `viewed`.
  const Storage* viewed = nullptr;
  uint64_t serial = 0;
  uint8_t* data = nullptr;  // Where the host sees it, if it does.
  uint32_t width_texels = 0;
  Format format = Format::kBuffer;
  bool is_host_memory = false;
  // This queue has laid an image out at this value.
  Queue* laid_out_on = nullptr;
  uint64_t laid_out = 0;
};

// Safe from any thread.
class Allocator {
 public:
  explicit Allocator(const Context& context) : context_(context) {}

  // An image has yet to be laid out.
  std::unique_ptr<Storage> make(const Extent& extent, Use use);
  // What that takes, with a block to itself.
  uint64_t size_of(const Extent& extent, Use use) const;
  // See Device::view.
  std::unique_ptr<Storage> view(const Storage& buffer, const Extent& row) const;
  // A buffer that the host reads and writes. Direct reads can reach ordinary memory on any system,
  // so one `for_files` is that, if the device can import it.
  std::unique_ptr<Storage> make_for_host(uint64_t size_bytes, bool for_files) const;
  // See Device::share_blocks.
  bool share_blocks(bool may_share);

 private:
  // Not yet in any block.
  std::unique_ptr<Storage> describe(const Extent& extent, Use use, MemoryRequirements& needs,
                                    bool is_imported = false) const;
  uint32_t choose_type(uint32_t allowed, Flags needed, Flags wanted) const;
  std::shared_ptr<Block> allocate(uint64_t size_bytes, uint32_t type, bool is_mapped) const;
  std::shared_ptr<Block> import(const MemoryRequirements& needs) const;
  void bind(Storage& storage, std::shared_ptr<Block> block, uint64_t offset) const;

  const Context& context_;
  std::mutex mutex_;  // Guards every field below.
  bool may_share_ = false;
  uint64_t shared_bytes_ = 0;
  std::weak_ptr<Block> open_;  // The latest shared block.
};

}  // namespace flashmem::vk
