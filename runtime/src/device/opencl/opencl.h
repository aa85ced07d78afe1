// The device layer on OpenCL 1.2.
#pragma once

#include "device/device.h"

namespace flashmem::cl {

// Every device of every platform. Fails if there is none.
std::vector<DeviceListing> list_devices();

}  // namespace flashmem::cl
