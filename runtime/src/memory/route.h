// How pages reach a device's slots: copied from staging, or read into the slot itself.
#pragma once

#include <cinttypes>

#include "base/error.h"
#include "device/device.h"
#include "package/footprint.h"

namespace flashmem {

// Safe from any thread.
class Route {
 public:
  Route(Device& device, uint64_t choice) : device_(device), choice_(choice) {
    if (choice > FLASHMEM_UPLOAD_MAPPED) {
      fail(FLASHMEM_INVALID_ARGUMENT, "%" PRIu64 " is not a flashmem_upload_route", choice);
    }
    if (choice == FLASHMEM_UPLOAD_AUTO && !(device.info().shares_host_memory && maps_images())) {
      choice_ = FLASHMEM_UPLOAD_COPY;
    }
  }

  // True if the engine was told to use the mapped route, and no other.
  bool must_map() const { return choice_ == FLASHMEM_UPLOAD_MAPPED; }

  // True if pages of this class are read straight into their slots.
  bool maps(const SlotClass& slot_class) const {
    const uint64_t pitch = device_.info().image_pitch_texels;
    return choice_ != FLASHMEM_UPLOAD_COPY &&
           (slot_class.format == Format::kBuffer ||
            (pitch != 0 && slot_class.width_texels % pitch == 0));
  }

  std::unique_ptr<Memory> make_slot(const SlotClass& slot_class) const {
    return device_.make(slot_class, use(slot_class));
  }

  Footprint footprint() const {
    return {[this](const Extent& extent, bool is_slot) {
              return device_.size_of(extent, is_slot ? use(extent) : Use::kReadWrite);
            },
            device_.own_bytes()};
  }

 private:
  Use use(const SlotClass& slot_class) const {
    return maps(slot_class) ? Use::kMapped : Use::kUploaded;
  }

  // A driver may offer mapped images and still refuse a format, so this tries one row of each.
  bool maps_images() const {
    const auto width = static_cast<uint32_t>(device_.info().image_pitch_texels);
    if (width == 0) return false;
    try {
      for (const Format format :
           {Format::kFloat32, Format::kFloat16, Format::kUnorm8, Format::kUint32}) {
        device_.make({format, width, row_bytes(format, width)}, Use::kMapped);
      }
    } catch (const Error&) {
      return false;
    }
    return true;
  }

  Device& device_;
  uint64_t choice_;  // Auto stays only where it means "mapped, for the classes that allow it".
};

}  // namespace flashmem
