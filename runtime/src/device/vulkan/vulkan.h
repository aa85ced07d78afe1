// The device layer on Vulkan 1.1.
#pragma once

#include "device/device.h"

namespace flashmem::vk {

// Every device that can compute. Fails if there is none.
std::vector<DeviceListing> list_devices();

}  // namespace flashmem::vk
