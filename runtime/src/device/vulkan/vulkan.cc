#include "device/vulkan/vulkan.h"

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "device/vulkan/stream.h"

namespace flashmem::vk {
namespace {

class VulkanDevice final : public Device {
 public:
  VulkanDevice(const Offer& offer, bool low_priority)
      : context_(offer, low_priority),
        allocator_(context_),
        bounce_(allocator_.make_for_host(kBounceBytes, false)),
        compute_(context_, pair_, bounce_.get()),
        transfer_(context_, pair_, nullptr) {}
  // Each may be waiting for the other's semaphore.
  ~VulkanDevice() override { compute_.settle(); }

  const flashmem_device_info& info() const override { return context_.offer.info; }
  const char* half_arithmetic_name() const override { return "shaderFloat16"; }
  uint64_t allocation_step_bytes() const override { return 0; }
  uint64_t own_bytes() const override { return kVulkanDeviceBytes; }
  uint64_t size_of(const Extent& extent, Use use) const override {
    return allocator_.size_of(extent, use);
  }
  bool share_blocks(bool may_share) override { return allocator_.share_blocks(may_share); }
  Queue& compute() override { return compute_; }
  Queue& transfer() override { return transfer_; }
  size_t launches_per_flush() const override { return kMostCommands; }

  std::unique_ptr<Memory> make(const Extent& extent, Use use) override {
    std::unique_ptr<Storage> storage = allocator_.make(extent, use);
    if (extent.format == Format::kBuffer) return storage;
    storage->laid_out = transfer_.lay_out(*storage);
    storage->laid_out_on = &transfer_;
    if (use != Use::kUploaded) transfer_.wait(storage->laid_out);
    return storage;
  }
  std::unique_ptr<Memory> view(const Memory& buffer, const Extent& row) override {
    return allocator_.view(Storage::of(buffer), row);
  }
  std::unique_ptr<HostMemory> make_host_memory(uint64_t size_bytes) override {
    return std::make_unique<HostStorage>(allocator_.make_for_host(size_bytes, true));
  }

  size_t compiler_threads() const override {
    return std::clamp<size_t>(std::thread::hardware_concurrency(), 1, 16);
  }
  bool compiles_singly() const override { return true; }
  const char* compiler_options() const override { return ""; }
  std::unique_ptr<Binary> compile(const std::vector<std::string_view>& /*sources*/) override {
    return open_pipeline_cache(context_, {});
  }
  std::unique_ptr<Binary> load_binary(std::string_view bytes) override {
    return open_pipeline_cache(context_, bytes);
  }

 private:
  const Context context_;
  Allocator allocator_;
  const std::unique_ptr<Storage> bounce_;
  Stream::Pair pair_;
  Stream compute_;
  Stream transfer_;
};
static_assert(sizeof(VulkanDevice) + kBounceBytes <= kVulkanDeviceBytes);

}  // namespace

std::vector<DeviceListing> list_devices() {
  std::array<Dispatchable, 32> found{};
  uint32_t count = found.size();
  // A loader with no device reports an error, and leaves the array empty.
  api().EnumeratePhysicalDevices(api().instance, &count, found.data());
  std::vector<DeviceListing> devices;
  for (Dispatchable physical : found) {
    if (!physical) break;
    Offer offer(physical);
    if (!offer.info.name[0]) continue;
    offer.info.index = devices.size();
    devices.push_back(
        {offer.info, [offer](bool low) { return std::make_unique<VulkanDevice>(offer, low); }});
  }
  if (devices.empty()) {
    fail(FLASHMEM_NO_DEVICE,
         "Vulkan has no device of version 1.1; install your GPU's Vulkan driver, or a CPU one (on "
         "Debian, mesa-vulkan-drivers)");
  }
  return devices;
}

}  // namespace flashmem::vk
