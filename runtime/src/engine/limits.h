// Whether a package fits a device.
#pragma once

#include "memory/route.h"
#include "package/package.h"

namespace flashmem {

// Fails unless the device can hold the package's buffers and images, and run its kernels.
void check_limits(const Package& package, const Device& device, const Route& route);
// Fails unless the function suits each launch of that kernel.
void check_function(const Package& package, const Device& device, size_t kernel,
                    const Function& function);

}  // namespace flashmem
