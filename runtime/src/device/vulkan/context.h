// What a Vulkan device offers, and the device once it is open.
#pragma once

#include <array>
#include <atomic>
#include <utility>

#include "device/device.h"
#include "device/vulkan/api.h"

namespace flashmem::vk {

constexpr Flags kHostMemory = kMemoryPropertyHostVisible | kMemoryPropertyHostCoherent;

struct Offer {
  // A queue's family, and its number there.
  using Place = std::pair<uint32_t, uint32_t>;

  // `info.name` stays empty for a device that cannot serve.
  explicit Offer(Dispatchable device);

  // The first of the `allowed` types that has these properties, or -1.
  int memory_type(uint32_t allowed, Flags properties) const;

  Dispatchable physical;
  flashmem_device_info info{};
  PhysicalDeviceLimits limits{};
  PhysicalDeviceMemoryProperties memory{};
  Place compute, transfer;  // The same, if there is one queue.
  uint32_t timestamp_bits = 0;
  uint64_t import_alignment = 0;  // 0 if it cannot import the host's memory.
  bool is_discrete = false;
  bool keeps_nans = false;
  bool writes_any_image = false;
  bool has_subgroups = false;
  bool has_dot_products = false;
  bool has_priorities = false;

 private:
  bool choose_queues(bool can_have_two);
};

// An object of a device.
class Handle {
 public:
  using Destroy = void (*)(Dispatchable, Object, const void*);

  Handle() = default;
  Handle(Dispatchable device, Object object, Destroy destroy)
      : device_(device), object_(object), destroy_(destroy) {}
  Handle(Handle&& other) noexcept { *this = std::move(other); }
  Handle& operator=(Handle&& other) noexcept;
  ~Handle();
  const Object& get() const { return object_; }

 private:
  Dispatchable device_ = nullptr;
  Object object_ = 0;
  Destroy destroy_ = nullptr;
};

// Safe from any thread.
class Context : public Resource {
 public:
  Context(const Offer& from, bool low_priority);
  ~Context() override { vk.DestroyDevice(device, nullptr); }

  template <typename Info>
  Handle make(Result (*create)(Dispatchable, const Info*, const void*, Object*), const Info& info,
              Handle::Destroy destroy, const char* action) const {
    Object object = 0;
    check(create(device, &info, nullptr, &object), action);
    return {device, object, destroy};
  }
  bool has_two_queues() const { return offer.compute != offer.transfer; }
  // No other memory or function of this device has had it.
  uint64_t new_serial() const { return ++serials_; }

  const Api& vk = api();
  const Offer offer;
  Dispatchable device = nullptr;

 private:
  mutable std::atomic<uint64_t> serials_{0};
};

}  // namespace flashmem::vk
