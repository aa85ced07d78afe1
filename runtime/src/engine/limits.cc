#include "engine/limits.h"

#include <cinttypes>

namespace flashmem {
namespace {

void require_within(const Package& package, const flashmem_device_info& device, const char* what,
                    uint64_t needed, uint64_t limit) {
  if (needed <= limit) return;
  fail(FLASHMEM_UNSUPPORTED,
       "%s needs %s of %" PRIu64 " and %s allows %" PRIu64
       "; compile the model again for this device's target",
       package.name.c_str(), what, needed, device.name, limit);
}

void check_half_arithmetic(const Package& package, const Device& device) {
  if (device.info().has_fp16 || !package.program.half_arithmetic) return;
  fail(FLASHMEM_UNSUPPORTED,
       "%s computes in half precision and %s lacks %s; compile the model again without half "
       "arithmetic",
       package.name.c_str(), device.info().name, device.half_arithmetic_name());
}

void check_route(const Package& package, const flashmem_device_info& device, const Route& route) {
  for (const SlotClass& slot_class : package.program.slot_classes) {
    if (!route.must_map() || route.maps(slot_class)) continue;
    fail(FLASHMEM_UNSUPPORTED,
         "%s cannot view a buffer as an image %u texels wide, which the mapped upload route needs "
         "for %s; choose the auto or copy route",
         device.name, slot_class.width_texels, package.name.c_str());
  }
}

}  // namespace

void check_limits(const Package& package, const Device& chosen, const Route& route) {
  const flashmem_device_info& device = chosen.info();
  const auto require = [&](const char* what, uint64_t needed, uint64_t limit) {
    require_within(package, device, what, needed, limit);
  };
  const Program& program = package.program;
  require("an allocation, in bytes,", package.stated_arena_bytes, device.max_allocation_bytes);
  for (const uint64_t size_bytes : program.state_parts) {
    require("an allocation, in bytes,", size_bytes, device.max_allocation_bytes);
  }
  for (const SlotClass& slot_class : program.slot_classes) {
    require("an allocation, in bytes,", slot_class.size_bytes, device.max_allocation_bytes);
    if (slot_class.format == Format::kBuffer) continue;
    if (device.max_image_width == 0) {
      fail(FLASHMEM_UNSUPPORTED, "%s has no images; compile %s again with --storage buffer",
           device.name, package.name.c_str());
    }
    require("an image width", slot_class.width_texels, device.max_image_width);
    require("an image height", slot_class.rows(), device.max_image_height);
  }
  for (uint32_t i = 0; i < kViewFormats; ++i) {
    const uint64_t texels = package.view_extent(i).width_texels;
    if (!package.views[i] || texels <= device.max_view_texels) continue;
    fail(FLASHMEM_UNSUPPORTED,
         "%s reads its activations through a texture of %" PRIu64 " texels and %s allows %" PRIu64
         "; compile the model without tuning, or tune it on this device",
         package.name.c_str(), texels, device.name, device.max_view_texels);
  }
  for (const Kernel& kernel : program.kernels) {
    require("a work group size", kernel.group_size, device.max_group_size);
    require("local memory, in bytes,", kernel.local_bytes, device.local_bytes);
  }
  check_half_arithmetic(package, chosen);
  check_route(package, device, route);
}

void check_function(const Package& package, const Device& device, size_t kernel,
                    const Function& function) {
  require_within(package, device.info(), "a kernel's work group size",
                 package.program.kernels[kernel].group_size, function.max_group_size());
  const uint32_t count = function.parameter_count();
  package.program.for_each_launch(kernel, [&](const Launch& launch, const Argument* arguments) {
    if (launch.argument_count != count) {
      fail_damaged(package.name.c_str(), "a launch has the wrong number of arguments for kernel",
                   kernel);
    }
    for (uint32_t i = 0; i < count; ++i) {
      const ArgumentKind kind = arguments[i].kind;
      const bool is_integer = kind == ArgumentKind::kScalar || kind == ArgumentKind::kTerm ||
                              kind == ArgumentKind::kInputScalar;
      if (!function.takes(i, is_integer)) {
        fail_damaged(package.name.c_str(), "a launch has the wrong kind of argument for kernel",
                     kernel);
      }
    }
  });
}

}  // namespace flashmem
