// What the runtime needs of a GPU, in terms that any API can offer. Everything is safe from any
// thread, except that one thread at a time dispatches. A device outlives all that
// it made, and memory outlives the commands that use it.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "base/format.h"
#include "base/sync.h"
#include "flashmem.h"

namespace flashmem {

// A base for what is only ever held by pointer.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;
};

// A buffer or a 2D image. A range of an image is in bytes too, and is whole rows.
class Memory : public Resource {
 public:
  // If it is mapped: whether a direct read can fill it, and the host read it back at full speed.
  virtual bool is_ordinary() const = 0;
};
// The most that one takes of the heap.
constexpr size_t kMemoryRecordBytes = 32;

enum class Use : uint8_t {
  kReadWrite,  // Kernels read and write it.
  kUploaded,   // Kernels read it, and upload() fills it.
  kMapped      // Kernels read it, and the host fills it through map().
};

// Host memory that the device copies from and to at full speed.
class HostMemory : public Resource {
 public:
  virtual uint8_t* data() const = 0;
};

// A kernel, ready to dispatch.
class Function : public Resource {
 public:
  // Its bindings and constants together.
  virtual uint32_t parameter_count() const = 0;
  virtual uint64_t max_group_size() const = 0;
  // False if it is known to take the other kind of argument there.
  virtual bool takes(uint32_t /*position*/, bool /*is_integer*/) const { return true; }
};

// A kernel as the device's API takes it.
struct KernelCode {
  const char* name;
  std::string_view code;
  std::string is_arena;  // For a shader: by parameter, 1 if every launch binds the arena there.
};

// Kernels that were compiled together. Its functions may outlive it.
class Binary : public Resource {
 public:
  virtual std::unique_ptr<Function> function(const KernelCode& kernel) const = 0;
  // The bytes that Device::load_binary takes, once its functions have been made.
  virtual uint64_t size_bytes() const = 0;
  virtual void copy_to(char* bytes, uint64_t size_bytes) const = 0;
};

// Each list is in the kernel's order. `position` counts through both, for an API that has one list.
struct Dispatch {
  struct Binding {
    uint32_t position;
    const Memory* memory;
  };
  struct Constant {
    uint32_t position;
    int32_t value;
  };

  const Function* function = nullptr;
  uint32_t first_group = 0;  // Above 0 only for a package that has a bound on its launches.
  uint32_t groups = 0;
  uint32_t group_size = 0;
  std::vector<Binding> bindings;
  std::vector<Constant> constants;
};

// Runs commands in order, and blocks only where it says so.
//
// A command that signals returns the next value of the queue's timeline. The queue has reached that
// value once the command, and so every earlier one, is complete. 0 is always reached. A command's
// `after` is a value of the device's other queue, which must have been flushed since giving it.
class Queue : public Resource {
 public:
  struct Times {
    Clock::time_point start, end;
  };

  // Returns 0 unless it `signals`, which has a cost.
  virtual uint64_t dispatch(const Dispatch& dispatch, uint64_t after, bool signals) = 0;

  // A copy that signals. `data` lies in `host`.
  virtual uint64_t upload(const Memory& to, uint64_t offset, uint64_t size_bytes,
                          const HostMemory& host, const uint8_t* data, uint64_t after) = 0;
  // Of a finished queue. Returns once `data`, which lies in `host`, is filled. Many threads may do
  // this side by side.
  virtual void download(const Memory& from, uint64_t offset, uint64_t size_bytes,
                        const HostMemory& host, uint8_t* data) = 0;

  // Copies between a buffer and any host memory, which is in use until the next finish().
  virtual void write(const Memory& to, uint64_t offset, uint64_t size_bytes, const void* data) = 0;
  virtual void read(const Memory& from, uint64_t offset, uint64_t size_bytes, void* data) = 0;
  virtual void zero(const Memory& buffer, uint64_t size_bytes) = 0;

  // Blocks until the host may write the range, whose content is then undefined.
  virtual uint8_t* map(const Memory& memory, uint64_t offset, uint64_t size_bytes) = 0;
  // Hands the range back to the device. Signals if that takes a command, and otherwise gives 0.
  virtual uint64_t unmap(const Memory& memory, uint8_t* data) = 0;
  // For clean-up: the same, and blocks until it has ended.
  virtual void abandon(const Memory& memory, uint8_t* data) noexcept = 0;

  // Makes sure that the commands so far will start.
  virtual void flush() = 0;
  // These block, and fail if a command did.
  virtual void wait(uint64_t value) = 0;
  virtual void finish() = 0;
  // For clean-up: these block until the commands have ended, well or badly.
  virtual void settle(uint64_t value) noexcept = 0;
  virtual void settle() noexcept = 0;

  // Between these two, each of which settles the queue, signalling commands are timed. Allocates.
  virtual void start_timing() = 0;
  virtual void stop_timing() noexcept = 0;
  // Blocks until the command is complete.
  virtual Times times(uint64_t value) = 0;
};

class Device : public Resource {
 public:
  virtual const flashmem_device_info& info() const = 0;
  // What the API calls the feature behind `has_fp16`.
  virtual const char* half_arithmetic_name() const = 0;

  // What the driver rounds a large allocation up to without saying so, if that is much. Such a
  // device must let one range of a buffer or image be uploaded while kernels read another.
  virtual uint64_t allocation_step_bytes() const = 0;

  // What it holds for itself, and what make() takes, as far as the driver tells.
  virtual uint64_t own_bytes() const { return 0; }
  virtual uint64_t size_of(const Extent& extent, Use /*use*/) const { return extent.size_bytes; }
  // Whether slots may share blocks, of which no part can be freed alone. That is quicker, and only
  // for an engine with no budget. Returns true if it turns that off and some slots may have.
  virtual bool share_blocks(bool /*may_share*/) { return false; }

  // Launches that are worth a flush of their own. Some drivers start nothing until one.
  virtual size_t launches_per_flush() const = 0;
  virtual Queue& compute() = 0;
  // For uploads that overlap the compute queue's work.
  virtual Queue& transfer() = 0;

  // A mapped image needs a width that is a multiple of `image_pitch_texels`.
  virtual std::unique_ptr<Memory> make(const Extent& extent, Use use) = 0;
  // One row of texels from the start of a buffer that kernels write, for other kernels to read.
  virtual std::unique_ptr<Memory> view(const Memory& buffer, const Extent& row) = 0;
  virtual std::unique_ptr<HostMemory> make_host_memory(uint64_t size_bytes) = 0;

  // How many binaries are worth compiling at once.
  virtual size_t compiler_threads() const = 0;
  // False if a binary has so large a fixed cost that each thread should make only one.
  virtual bool compiles_singly() const = 0;
  // All that a binary depends on, beside its sources and the names in info().
  virtual const char* compiler_options() const = 0;
  virtual std::unique_ptr<Binary> compile(const std::vector<std::string_view>& sources) = 0;
  virtual std::unique_ptr<Binary> load_binary(std::string_view bytes) = 0;
};

struct DeviceListing {
  flashmem_device_info info;
  std::function<std::unique_ptr<Device>(bool low_priority)> open;
};

// Such a GPU also draws the screen, its driver kills a long launch, and memory is scarce.
bool is_phone(const flashmem_device_info& device);

// Each `api` is a flashmem_api, and not the automatic one.
const char* api_name(uint64_t api);
// Every device, by its index. Fails if there is none.
std::vector<DeviceListing> list_devices(uint64_t api);
DeviceListing choose_device(uint64_t api, uint32_t type, uint32_t index);

}  // namespace flashmem
