// Lists the devices of every API, and chooses one.
#include <algorithm>

#include "base/error.h"
#include "device/opencl/opencl.h"

namespace flashmem {

std::vector<DeviceListing> list_devices() { return cl::list_devices(); }

DeviceListing choose_device(uint32_t type, uint32_t index) {
  const std::vector<DeviceListing> devices = list_devices();
  if (type > FLASHMEM_DEVICE_BY_INDEX) {
    fail(FLASHMEM_INVALID_ARGUMENT, "%u is not a flashmem_device_type", type);
  }
  if (type == FLASHMEM_DEVICE_BY_INDEX) {
    if (index < devices.size()) return devices[index];
    fail(FLASHMEM_NO_DEVICE, "there is no OpenCL device %u; choose from 0 to %zu", index,
         devices.size() - 1);
  }
  for (const DeviceListing& device : devices) {
    if (device.info.type == std::max<uint32_t>(type, FLASHMEM_DEVICE_GPU)) return device;
  }
  if (type == FLASHMEM_DEVICE_ANY) return devices.front();
  fail(FLASHMEM_NO_DEVICE, "there is no OpenCL %s; install its driver, or use device 0 (%s)",
       type == FLASHMEM_DEVICE_GPU ? "GPU" : "CPU device", devices.front().info.name);
}

}  // namespace flashmem
