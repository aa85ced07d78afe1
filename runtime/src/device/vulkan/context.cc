#include "device/vulkan/context.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "base/checksum.h"

namespace flashmem::vk {
namespace {

constexpr const char* kHalves = "VK_KHR_shader_float16_int8";
constexpr const char* kDotProducts = "VK_KHR_shader_integer_dot_product";
constexpr const char* kFloatControls = "VK_KHR_shader_float_controls";
constexpr const char* kTimelines = "VK_KHR_timeline_semaphore";
constexpr const char* kQueryReset = "VK_EXT_host_query_reset";
constexpr const char* kPriorities = "VK_EXT_global_priority";
constexpr const char* kHostImport = "VK_EXT_external_memory_host";
// Rows of pages are multiples of this, and an image that the driver pads is refused when made.
constexpr uint64_t kMappedPitchTexels = 256;

// Puts `link` in the chain of `first`, if wanted.
template <typename First, typename Link>
void chain(First& first, Link& link, bool is_wanted = true) {
  if (is_wanted) link.pNext = std::exchange(first.pNext, &link);
}

}  // namespace

Offer::Offer(Dispatchable device) : physical(device) {
  const Api& vk = api();
  PhysicalDeviceProperties2 all;
  const PhysicalDeviceProperties& basic = all.properties;
  vk.GetPhysicalDeviceProperties(device, &all.properties);
  if (basic.apiVersion < kApiVersion11) return;

  uint32_t count = 0;
  check(vk.EnumerateDeviceExtensionProperties(device, nullptr, &count, nullptr), "answer a query");
  std::vector<ExtensionProperties> extensions(count);
  check(vk.EnumerateDeviceExtensionProperties(device, nullptr, &count, extensions.data()),
        "answer a query");
  const auto has = [&](const char* name) {
    return std::any_of(extensions.begin(), extensions.end(), [&](const ExtensionProperties& each) {
      return std::strcmp(each.extensionName, name) == 0;
    });
  };
  // A device with either extension must have its feature.
  if (!choose_queues(has(kTimelines) && has(kQueryReset))) return;

  PhysicalDeviceMaintenance3Properties sizes;
  PhysicalDeviceSubgroupProperties subgroups;
  PhysicalDeviceFloatControlsProperties floats;
  PhysicalDeviceExternalMemoryHostPropertiesEXT imports;
  chain(all, sizes);
  chain(all, subgroups);
  chain(all, floats, has(kFloatControls));
  chain(all, imports, has(kHostImport));
  vk.GetPhysicalDeviceProperties2(device, &all);
  PhysicalDeviceFeatures2 features;
  PhysicalDeviceShaderFloat16Int8Features halves;
  chain(features, halves, has(kHalves));
  vk.GetPhysicalDeviceFeatures2(device, &features);
  vk.GetPhysicalDeviceMemoryProperties(device, &memory);

  limits = basic.limits;
  import_alignment = imports.minImportedHostPointerAlignment;
  keeps_nans = floats.shaderSignedZeroInfNanPreserveFloat32 != 0;
  writes_any_image = features.features.shaderStorageImageWriteWithoutFormat != 0;
  has_subgroups = (subgroups.supportedStages & kShaderStageCompute) &&
                  (subgroups.supportedOperations & kSubgroupFeatureArithmetic);
  has_dot_products = has(kDotProducts);
  has_priorities = has(kPriorities);

  info.struct_size = sizeof info;
  info.api = FLASHMEM_API_VULKAN;
  std::memcpy(info.name, basic.deviceName, sizeof info.name - 1);
  std::snprintf(info.platform, sizeof info.platform, "Vulkan %u.%u", basic.apiVersion >> 22,
                basic.apiVersion >> 12 & 0x3FF);
  // Each vendor packs its version in a way of its own. The second number changes with its compiler.
  std::snprintf(info.driver, sizeof info.driver, "%08x-%08x", basic.driverVersion,
                static_cast<uint32_t>(checksum(basic.pipelineCacheUUID, 16)));
  std::snprintf(info.version, sizeof info.version, "Vulkan %x:%x %.32s", basic.vendorID,
                basic.deviceID, info.driver);
  const bool is_cpu = basic.deviceType == kPhysicalDeviceTypeCpu;
  if (basic.deviceType != 0) info.type = is_cpu ? FLASHMEM_DEVICE_CPU : FLASHMEM_DEVICE_GPU;
  const int local = std::max(memory_type(~0U, kMemoryPropertyDeviceLocal), 0);
  info.memory_bytes = memory.memoryHeaps[memory.memoryTypes[local].heapIndex].size;
  info.max_allocation_bytes =
      std::min<uint64_t>(limits.maxStorageBufferRange, sizes.maxMemoryAllocationSize);
  info.local_bytes = limits.maxComputeSharedMemorySize;
  info.max_group_size =
      std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]);
  info.max_image_width = info.max_image_height = limits.maxImageDimension2D;
  info.max_view_texels = limits.maxTexelBufferElements;
  info.has_fp16 = halves.shaderFloat16;
  // A page is checked where it lands, which is slow unless the host caches that memory.
  info.shares_host_memory =
      (is_cpu || basic.deviceType == kPhysicalDeviceTypeIntegratedGpu) &&
      memory_type(~0U, kHostMemory | kMemoryPropertyHostCached | kMemoryPropertyDeviceLocal) >= 0;
  is_discrete = basic.deviceType == kPhysicalDeviceTypeDiscreteGpu;
  info.image_pitch_texels = info.shares_host_memory ? kMappedPitchTexels : 0;
}

int Offer::memory_type(uint32_t allowed, Flags properties) const {
  for (uint32_t i = 0; i < memory.memoryTypeCount; ++i) {
    const bool suits = (memory.memoryTypes[i].propertyFlags & properties) == properties;
    if (suits && (allowed >> i & 1)) return static_cast<int>(i);
  }
  return -1;
}

// Kernels stay out of the graphics queue where they can: there NVIDIA runs a matmul a third slower.
// Uploads get a copy engine's queue, or else a second one beside the kernels'.
bool Offer::choose_queues(bool can_have_two) {
  std::array<QueueFamilyProperties, 16> families{};
  uint32_t count = families.size();
  api().GetPhysicalDeviceQueueFamilyProperties(physical, &count, families.data());
  const auto find = [&](Flags considered) {
    uint32_t i = 0;
    while (i < count && (families[i].queueFlags & considered) != kQueueCompute) ++i;
    return i;
  };
  uint32_t main = find(kQueueCompute | kQueueGraphics);
  if (main == count) main = find(kQueueCompute);
  if (main == count) return false;
  compute = {main, 0};
  transfer = {main, can_have_two && families[main].queueCount > 1 ? 1 : 0};
  timestamp_bits = families[main].timestampValidBits;
  for (uint32_t i = count; can_have_two && i-- > 0;) {
    const auto& [flags, queues, bits, step] = families[i];
    if ((flags & (kQueueGraphics | kQueueCompute | kQueueTransfer)) == kQueueTransfer &&
        bits == timestamp_bits && step.width == 1 && step.height == 1) {
      transfer = {i, 0};
    }
  }
  return true;
}

Handle& Handle::operator=(Handle&& other) noexcept {
  std::swap(device_, other.device_);
  std::swap(object_, other.object_);
  std::swap(destroy_, other.destroy_);
  return *this;
}

Handle::~Handle() {
  if (object_) destroy_(device_, object_, nullptr);
}

Context::Context(const Offer& from, bool low_priority) : offer(from) {
  constexpr float kShares[] = {0.5F, 0.5F};
  const bool has_two_families = offer.compute.first != offer.transfer.first;
  std::array<DeviceQueueCreateInfo, 2> queues;
  queues[0].queueFamilyIndex = offer.compute.first;
  queues[0].queueCount = 1 + offer.transfer.second;
  queues[1].queueFamilyIndex = offer.transfer.first;
  queues[1].queueCount = 1;
  queues[0].pQueuePriorities = queues[1].pQueuePriorities = kShares;

  DeviceCreateInfo info;
  std::array<const char*, 7> extensions{};
  const auto enable = [&](const char* name, bool is_wanted) {
    if (is_wanted) extensions[info.enabledExtensionCount++] = name;
    return is_wanted;
  };
  PhysicalDeviceFeatures features{};
  PhysicalDeviceShaderFloat16Int8Features halves;
  PhysicalDeviceShaderIntegerDotProductFeatures dots;
  PhysicalDeviceTimelineSemaphoreFeatures timelines;
  PhysicalDeviceHostQueryResetFeatures resets;
  features.shaderStorageImageWriteWithoutFormat = offer.writes_any_image;
  halves.shaderFloat16 = dots.shaderIntegerDotProduct = 1;
  timelines.timelineSemaphore = resets.hostQueryReset = 1;
  chain(info, halves, enable(kHalves, offer.info.has_fp16 != 0));
  chain(info, dots, enable(kDotProducts, offer.has_dot_products));
  chain(info, timelines, enable(kTimelines, has_two_queues()));
  chain(info, resets, enable(kQueryReset, has_two_queues()));
  const DeviceQueueGlobalPriorityCreateInfoKHR low;
  if (enable(kPriorities, low_priority && offer.has_priorities))
    queues[0].pNext = queues[1].pNext = &low;
  enable(kFloatControls, offer.keeps_nans);
  enable(kHostImport, offer.import_alignment != 0);
  info.queueCreateInfoCount = has_two_families ? 2 : 1;
  info.pQueueCreateInfos = queues.data();
  info.ppEnabledExtensionNames = extensions.data();
  info.pEnabledFeatures = &features;
  check(vk.CreateDevice(offer.physical, &info, nullptr, &device), "open the device");
}

}  // namespace flashmem::vk
