// OpenCL's objects with owners, and its calls with their failures as errors.
#pragma once

#include <atomic>
#include <utility>

#include "base/error.h"
#include "base/pages.h"
#include "device/device.h"
#include "device/opencl/api.h"

namespace flashmem::cl {

inline void check(Int code, const char* action) {
  if (code == 0) return;
  if (code == kAllocationFailure || code == kOutOfHostMemory) {
    fail(FLASHMEM_OUT_OF_MEMORY,
         "the OpenCL driver ran out of memory to %s (error %d); set a lower budget", action, code);
  }
  fail(FLASHMEM_DEVICE_ERROR,
       "the OpenCL driver failed to %s (error %d); try again, with a new engine if it persists",
       action, code);
}

// Calls a function that reports its status through a last parameter.
template <auto Create, typename... Arguments>
void* create(const char* action, Arguments... arguments) {
  Int code = 0;
  void* object = call<Create>(arguments..., &code);
  check(code, action);
  return object;
}

template <typename T, auto Query, typename... Arguments>
T query(Arguments... arguments) {
  T value{};
  check(call<Query>(arguments..., sizeof value, &value, nullptr), "answer a query");
  return value;
}

template <auto Release>
class Handle {
 public:
  Handle() = default;
  explicit Handle(Object object) : object_(object) {}
  Handle(Handle&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Handle& operator=(Handle&& other) noexcept {
    reset(std::exchange(other.object_, nullptr));
    return *this;
  }
  ~Handle() { reset(); }
  void reset(Object object = nullptr) noexcept {
    if (Object old = std::exchange(object_, object)) call<Release>(old);
  }
  Object get() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  Object object_ = nullptr;
};

using Event = Handle<&Api::ReleaseEvent>;
using MemoryHandle = Handle<&Api::ReleaseMemObject>;

// A wait can fail for a reason of its own while the command runs on, hence the second try.
inline void settle_event(Object event) noexcept {
  if (event && call<&Api::WaitForEvents>(1, &event) != 0) call<&Api::WaitForEvents>(1, &event);
}

struct ClMemory : Memory {
  // A driver may give a released object's handle to the next, so handles can be compared only
  // while this count stands.
  static inline std::atomic<uint64_t> releases{0};

  ~ClMemory() override { ++releases; }
  static const ClMemory& of(const Memory& memory) { return static_cast<const ClMemory&>(memory); }
  // What a kernel receives.
  Object get() const { return image ? image.get() : buffer.get(); }

  bool is_ordinary() const override { return is_on_cpu || imported(); }
  virtual uint8_t* imported() const { return nullptr; }

  MemoryHandle buffer;  // Of an image, only if it is mapped.
  MemoryHandle image;   // If there is a buffer, a view of it.
  uint32_t width_texels = 0;
  Format format = Format::kBuffer;
  bool is_on_cpu = false;
};
static_assert(sizeof(ClMemory) <= kMemoryRecordBytes);

// Its buffer is ordinary memory, which the driver keeps coherent and does not let us map.
struct ImportedMemory final : ClMemory {
  explicit ImportedMemory(Pages own) : pages(std::move(own)) {}
  ~ImportedMemory() override {
    image.reset();
    buffer.reset();
  }
  uint8_t* imported() const override { return pages.get(); }

  const Pages pages;
};

class ClFunction final : public Function {
 public:
  // `group_size_limit` stands for the driver's answer, unless it is 0.
  ClFunction(Object program, const char* name, Object device, uint64_t group_size_limit)
      : kernel_(create<&Api::CreateKernel>("find a kernel", program, name)),
        device_(device),
        group_size_limit_(group_size_limit) {}

  Object get() const { return kernel_.get(); }
  // No other function of this process has had it.
  uint64_t serial() const { return serial_; }
  uint32_t parameter_count() const override {
    return query<Uint, &Api::GetKernelInfo>(get(), kArgumentCount);
  }
  uint64_t max_group_size() const override {
    if (group_size_limit_ != 0) return group_size_limit_;
    return query<size_t, &Api::GetKernelWorkGroupInfo>(get(), device_, kKernelGroupSize);
  }

 private:
  static inline std::atomic<uint64_t> next_serial_{0};

  const uint64_t serial_ = next_serial_++;
  Handle<&Api::ReleaseKernel> kernel_;
  Object device_;
  uint64_t group_size_limit_;
};

}  // namespace flashmem::cl
