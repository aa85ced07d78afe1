// Lists the devices of an API, and chooses one.
#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "base/error.h"
#include "device/opencl/opencl.h"
#include "device/vulkan/vulkan.h"

namespace flashmem {

bool is_phone(const flashmem_device_info& device) {
  const auto is_named = [&](const char* family) { return std::strstr(device.name, family); };
  constexpr const char* kFamilies[] = {"Adreno", "Mali", "Immortalis", "PowerVR", "Xclipse"};
  return std::any_of(std::begin(kFamilies), std::end(kFamilies), is_named);
}

const char* api_name(uint64_t api) { return api == FLASHMEM_API_VULKAN ? "Vulkan" : "OpenCL"; }

std::vector<DeviceListing> list_devices(uint64_t api) {
  if (api == FLASHMEM_API_VULKAN) return vk::list_devices();
  if (api == FLASHMEM_API_OPENCL) return cl::list_devices();
  fail(FLASHMEM_INVALID_ARGUMENT,
       "%" PRIu64 " is not an API; give FLASHMEM_API_OPENCL or FLASHMEM_API_VULKAN", api);
}

DeviceListing choose_device(uint64_t api, uint32_t type, uint32_t index) {
  const std::vector<DeviceListing> devices = list_devices(api);
  if (type > FLASHMEM_DEVICE_BY_INDEX) {
    fail(FLASHMEM_INVALID_ARGUMENT, "%u is not a flashmem_device_type", type);
  }
  if (type == FLASHMEM_DEVICE_BY_INDEX) {
    if (index < devices.size()) return devices[index];
    fail(FLASHMEM_NO_DEVICE, "there is no %s device %u; choose from 0 to %zu", api_name(api), index,
         devices.size() - 1);
  }
  for (const DeviceListing& device : devices) {
    if (device.info.type == std::max<uint32_t>(type, FLASHMEM_DEVICE_GPU)) return device;
  }
  if (type == FLASHMEM_DEVICE_ANY) return devices.front();
  fail(FLASHMEM_NO_DEVICE, "there is no %s %s; install its driver, or use device 0 (%s)",
       api_name(api), type == FLASHMEM_DEVICE_GPU ? "GPU" : "CPU device",
       devices.front().info.name);
}

}  // namespace flashmem
