// The device layer: the only code that calls the GPU's API. Every method is safe from any thread,
// except that one kernel's arguments belong to one thread at a time.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "opencl.h"
#include "program.h"

namespace flashmem {

template <auto Release>
class Handle {
 public:
  explicit Handle(cl::Object object = nullptr) : object_(object) {}
  Handle(Handle&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Handle& operator=(Handle&& other) noexcept {
    reset(std::exchange(other.object_, nullptr));
    return *this;
  }
  ~Handle() { reset(); }
  void reset(cl::Object object = nullptr) noexcept {
    if (cl::Object old = std::exchange(object_, object)) cl::call<Release>(old);
  }
  cl::Object get() const { return object_; }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  cl::Object object_;
};

using Memory = Handle<&cl::Api::ReleaseMemObject>;
using Binary = Handle<&cl::Api::ReleaseProgram>;

// The completion of one queued command. An empty event is complete.
class Event : public Handle<&cl::Api::ReleaseEvent> {
 public:
  using Handle::Handle;
  struct Times {
    int64_t start_ns, end_ns;  // Since the command was queued.
  };

  Event share() const;
  void wait() const;
  // For clean-up: returns once the command has ended, well or badly.
  void settle() const noexcept;
  // Of a complete command of a profiling queue.
  Times times() const;
};

class Function : public Handle<&cl::Api::ReleaseKernel> {
 public:
  Function() = default;
  Function(const Binary& binary, const char* name);
  uint32_t argument_count() const;
  void set(uint32_t index, int32_t value) const;
  void set(uint32_t index, const Memory& memory) const;
};

// Runs commands in order. None of them blocks, and host memory must outlive the command.
class Queue : public Handle<&cl::Api::ReleaseCommandQueue> {
 public:
  using Handle::Handle;
  // `done`, where given, receives the command's event.
  void launch(const Function& function, size_t groups, size_t group_size,
              const std::vector<Event>& after, Event* done) const;
  // For an image, the range is whole rows.
  void upload(const Memory& to, const Shape& shape, uint64_t offset, uint64_t size_bytes,
              const void* from, const Event& after, Event* done) const;
  void write(const Memory& to, uint64_t offset, uint64_t size_bytes, const void* from,
             Event* done = nullptr) const;
  void read(const Memory& from, uint64_t offset, uint64_t size_bytes, void* to,
            Event* done = nullptr) const;
  void zero(const Memory& memory, uint64_t size_bytes) const;
  // A command of another queue may wait for an event only after this.
  void flush() const;
  void finish() const;
  // For clean-up: returns once every command has ended, well or badly.
  void settle() const noexcept;
};

// A range of a buffer, open to the host. The buffer and the queue must outlive this.
class MappedRange {
 public:
  // Returns once the host may use the range.
  MappedRange(const Queue& queue, const Memory& buffer, cl::Bits access, uint64_t offset,
              uint64_t size_bytes);
  MappedRange(const MappedRange&) = delete;
  MappedRange& operator=(const MappedRange&) = delete;
  ~MappedRange();
  uint8_t* data() const { return data_; }
  // Hands the range back to the device, which may use it after `done`.
  void unmap(Event* done);

 private:
  const Queue& queue_;
  const Memory& buffer_;
  uint8_t* data_;
};

// What a slot holds on the device.
struct SlotMemory {
  Memory buffer;  // On the copy route, absent from an image's slot.
  Memory image;   // On the mapped route, a view of the buffer.
  // What a kernel receives.
  const Memory& get() const { return image ? image : buffer; }
};

class Device;

// Host memory that the device copies from and to at full speed.
class PinnedMemory {
 public:
  // `queue` must outlive this.
  PinnedMemory(const Device& device, const Queue& queue, uint64_t size_bytes);
  uint8_t* data() const { return mapping_.data(); }

 private:
  Memory memory_;
  MappedRange mapping_;
};

struct DeviceListing {
  cl::Object platform;
  cl::Object id;
  flashmem_device_info info;
};

// Every device of every platform. Fails if there is none.
std::vector<DeviceListing> list_devices();

class Device {
 public:
  // The default language is the device's highest 1.x. Given -cl-std, PoCL 7.1 loses read_imagef.
  static constexpr const char* kBuildOptions = "-w";

  explicit Device(const flashmem_engine_options& options);
  const flashmem_device_info& info() const { return listing_.info; }

  // True if the engine was told to use the mapped route, and no other.
  bool must_map() const { return route_ == FLASHMEM_UPLOAD_MAPPED; }
  // True if pages of this shape are read straight into their slots.
  bool maps(const Shape& shape) const;

  Queue make_queue(bool profiling) const;
  Memory make_buffer(uint64_t size_bytes, cl::Bits flags = cl::kReadWrite) const;
  Memory make_host_buffer(uint64_t size_bytes) const;
  SlotMemory make_slot(const Shape& shape) const;
  // An image that kernels write as well as read.
  Memory make_scratch_image(const Shape& shape) const;

  // How many programs are worth compiling at once.
  size_t compiler_threads() const;
  Binary compile(const std::vector<std::string_view>& sources) const;
  Binary load_binary(std::string_view bytes) const;
  static uint64_t binary_size(const Binary& binary);
  static void copy_binary(const Binary& binary, char* to);
  uint64_t max_group_size(const Function& function) const;

 private:
  void build(const Binary& binary) const;
  bool makes_views() const;
  Memory make_image(const Shape& shape, cl::Bits flags, const Memory& over) const;

  DeviceListing listing_;
  uint64_t route_;  // Auto stays only where it means "mapped, for the shapes that allow it".
  Handle<&cl::Api::ReleaseContext> context_;
};

}  // namespace flashmem
