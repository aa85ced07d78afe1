// An OpenCL library that forwards to the system's, and counts, fails, delays and poisons on the
// way. It can also act as a phone's GPU; see phone.h.
#include "spy.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "device/opencl/api.h"
#include "phone.h"

using namespace flashmem::cl;

namespace {

constexpr Int kOutOfResources = -5;
constexpr Bits kUseHostPointer = 8;
constexpr Uint kKernelLocalBytes = 0x11B2;

SpyState state;

const bool configured = [] {
  const char* name = std::getenv("FLASHMEM_SPY_PHONE");
  for (size_t i = 0; name && i < phone::kGpus.size(); ++i) {
    if (phone::kGpus[i].key == name) state.phone = static_cast<int64_t>(i) + 1;
  }
  state.imports = std::getenv("FLASHMEM_SPY_IMPORTS") != nullptr;
  if (const char* pitch = std::getenv("FLASHMEM_SPY_PITCH")) state.pitch_texels = std::atoi(pitch);
  return true;
}();

std::optional<phone::Gpu> gpu() {
  if (state.phone == 0) return std::nullopt;
  phone::Gpu chosen = phone::kGpus.at(state.phone - 1);
  if (state.pitch_texels != 0) chosen.pitch_texels = state.pitch_texels;
  return chosen;
}

Int refuse(Int code) {
  ++state.refusals;
  return code;
}

void* find(const char* name) {
  static void* library = dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_LOCAL);
  return dlsym(library, name);
}

const Api real = [] {
  Api api{};
#define FIND(result, name, parameters) \
  api.name = reinterpret_cast<decltype(api.name)>(find("cl" #name));
  FLASHMEM_CL_FUNCTIONS(FIND)
  return api;
}();
const auto create_user_event =
    reinterpret_cast<Object (*)(Object, Int*)>(find("clCreateUserEvent"));
const auto set_user_event = reinterpret_cast<Int (*)(Object, Int)>(find("clSetUserEventStatus"));
const auto fill_image =
    reinterpret_cast<Int (*)(Object, Object, const void*, const size_t*, const size_t*, Uint,
                             const Object*, Object*)>(find("clEnqueueFillImage"));
const auto copy_to_image =
    reinterpret_cast<Int (*)(Object, Object, Object, size_t, const size_t*, const size_t*, Uint,
                             const Object*, Object*)>(find("clEnqueueCopyBufferToImage"));
const auto marker = reinterpret_cast<Int (*)(Object, Uint, const Object*, Object*)>(
    find("clEnqueueMarkerWithWaitList"));
const auto on_destruction = reinterpret_cast<Int (*)(Object, void (*)(Object, void*), void*)>(
    find("clSetMemObjectDestructorCallback"));

struct Allocation {
  int64_t size_bytes;    // 0 for a view.
  size_t width, height;  // 0 for a buffer.
  bool is_slot;
  bool written = false;
  Object partner = nullptr;                             // A view's buffer, or a buffer's view.
  size_t row_bytes = 0;                                 // Of a buffer's view.
  std::map<void*, std::pair<size_t, size_t>> mapped{};  // Offsets and sizes, by address.
  bool is_imported = false;
};

std::mutex mutex;  // Guards everything below.
std::map<Object, Allocation> allocations;
std::map<Object, Object> contexts;                          // By queue.
std::map<Object, int64_t> launch_numbers;                   // By event.
std::map<Object, std::map<Uint, Object>> memory_arguments;  // By kernel and index.
int64_t launches_waited = 0;
Object launch_queue = nullptr;
std::minstd_rand random_numbers;

bool must_fail() {
  const int64_t call = ++state.calls;
  const int64_t at = state.fail_at;
  return at != 0 && (call == at || (call > at && state.stay_failed));
}

void raise_to(std::atomic<int64_t>& most, int64_t value) { most = std::max(most.load(), value); }

template <typename Function, typename... Arguments>
Int forward(Function function, Arguments... arguments) {
  return must_fail() ? kOutOfResources : function(arguments...);
}

template <typename Function, typename... Arguments>
Object create(Int* code, Function function, Arguments... arguments) {
  if (must_fail()) {
    *code = kOutOfResources;
    return nullptr;
  }
  Object object = function(arguments..., code);
  if (object) ++state.objects;
  return object;
}

Int release(Int (*function)(Object), Object object) {
  --state.objects;
  return function(object);
}

Object record(Object memory, const Allocation& allocation) {
  if (!memory) return nullptr;
  {
    const std::lock_guard lock(mutex);
    allocations[memory] = allocation;
    ++state.allocations;
    raise_to(state.peak_bytes, state.device_bytes += allocation.size_bytes);
  }
  if (const auto observer = state.on_allocation.load()) observer();
  return memory;
}

// A write that waits for a launch is the first of a new page, so the old page may go entirely.
void poison(Object queue, Object memory, Uint count, const Object* after) {
  std::unique_lock lock(mutex);
  Allocation& allocation = allocations.at(memory);
  const bool is_new = allocation.is_slot && !std::exchange(allocation.written, true);
  const Allocation target = allocation;
  lock.unlock();
  if (!state.poison || (!is_new && count == 0)) return;
  if (target.width == 0) {
    const uint8_t pattern = 0x47;
    real.EnqueueFillBuffer(queue, memory, &pattern, 1, 0, target.size_bytes, count, after, nullptr);
  } else {
    const std::array<float, 4> color{1, 1, 1, 1};
    const std::array<size_t, 3> origin{}, region{target.width, target.height, 1};
    fill_image(queue, memory, color.data(), origin.data(), region.data(), count, after, nullptr);
  }
}

// Calls `command(count, list, done)`, with one more event in the list if it is to start late.
template <typename Command>
Int enqueue(Object queue, int64_t delay_us, Uint count, const Object* after, Object* done,
            Command command, bool may_fail = true) {
  if (may_fail && must_fail()) return kOutOfResources;
  std::vector<Object> list(after, after + count);
  Object gate = nullptr;
  std::chrono::microseconds delay{};
  if (delay_us != 0) {
    const std::lock_guard lock(mutex);
    // Most commands stay prompt, so that the late ones are overtaken.
    if (random_numbers() % 4 == 0) {
      delay = std::chrono::microseconds(random_numbers() % delay_us);
      list.push_back(gate = create_user_event(contexts.at(queue), nullptr));
    }
  }
  const Int code = command(list.size(), list.empty() ? nullptr : list.data(), done);
  if (code == 0 && done) ++state.objects;
  if (gate) {
    std::thread([gate, delay] {
      std::this_thread::sleep_for(delay);
      set_user_event(gate, 0);
      real.ReleaseEvent(gate);
    }).detach();
  }
  return code;
}

// A lost device has stopped too, so its commands end before a wait reports the loss.
template <typename Function, typename... Arguments>
Int await(Function function, Arguments... arguments) {
  ++state.waits;
  if (!must_fail()) return function(arguments...);
  if (state.stay_failed) function(arguments...);
  return kOutOfResources;
}

Allocation allocation_of(Object memory) {
  const std::lock_guard lock(mutex);
  return allocations.at(memory);
}

// The error that the phone would give for a launch.
Int judge_launch(const phone::Gpu& limits, Object kernel, size_t group_size) {
  uint64_t local_bytes = 0;
  real.GetKernelWorkGroupInfo(kernel, nullptr, kKernelLocalBytes, sizeof local_bytes, &local_bytes,
                              nullptr);
  if (group_size > limits.kernel_group_size) return phone::kInvalidGroupSize;
  if (local_bytes > limits.local_bytes) return kOutOfResources;
  const std::lock_guard lock(mutex);
  for (const auto& [index, memory] : memory_arguments[kernel]) {
    const Allocation& given = allocations.at(memory);
    const Allocation& backing = given.size_bytes == 0 ? allocations.at(given.partner) : given;
    if (!backing.mapped.empty()) return phone::kInvalidOperation;
  }
  return 0;
}

Object import_memory(Object context, Bits flags, const intptr_t*, void* memory, size_t size,
                     Int* code) {
  Allocation allocation{static_cast<int64_t>(size), 0, 0, true};
  allocation.is_imported = true;
  return record(create(code, real.CreateBuffer, context, flags | kUseHostPointer, size, memory),
                allocation);
}

// A view of imported memory follows it with no command of the runtime's.
void refresh_imported_views(Object queue, Object kernel, Uint count, const Object* after) {
  const std::lock_guard lock(mutex);
  for (const auto& [index, memory] : memory_arguments[kernel]) {
    const Allocation& view = allocations.at(memory);
    if (view.size_bytes != 0 || !allocations.at(view.partner).is_imported) continue;
    const std::array<size_t, 3> origin{}, region{view.width, view.height, 1};
    copy_to_image(queue, view.partner, memory, 0, origin.data(), region.data(), count, after,
                  nullptr);
  }
}

void override_size(int64_t chosen, void* value) {
  if (chosen != 0 && value) *static_cast<size_t*>(value) = chosen;
}

}  // namespace

#define EVENTS Uint count, const Object *after, Object *done
#define QUERY Uint what, size_t size, void *value, size_t *returned

extern "C" {

SpyState* spy_state() { return &state; }

// Whether the address lies in what the driver has mapped.
bool spy_maps(const void* address) {
  const std::lock_guard lock(mutex);
  for (const auto& [memory, allocation] : allocations) {
    for (const auto& [start, range] : allocation.mapped) {
      if (address >= start && address < static_cast<char*>(start) + range.second) return true;
    }
  }
  return false;
}

Int clGetPlatformIDs(Uint count, Object* ids, Uint* found) {
  return forward(real.GetPlatformIDs, count, ids, found);
}
Int clGetPlatformInfo(Object platform, QUERY) {
  const Int code = forward(real.GetPlatformInfo, platform, what, size, value, returned);
  if (state.as_nvidia && what == kPlatformName && size > 6) std::memcpy(value, "NVIDIA", 7);
  return code;
}
Int clGetDeviceIDs(Object platform, Bits type, Uint count, Object* ids, Uint* found) {
  return forward(real.GetDeviceIDs, platform, type, count, ids, found);
}
Int clGetDeviceInfo(Object device, QUERY) {
  const auto limits = gpu();
  const Int code = forward([&] {
    if (limits && what == kDeviceVersion) {
      return phone::Query{size, value, returned}.answer(
          ("OpenCL 3.0 r" + std::to_string(state.version)).c_str());
    }
    const auto answer = limits ? describe(*limits, what, {size, value, returned}) : std::nullopt;
    return answer ? *answer : real.GetDeviceInfo(device, what, size, value, returned);
  });
  if (what == kMaxImageHeight) override_size(state.max_image_height, value);
  return code;
}
Int clGetProgramInfo(Object program, QUERY) {
  return forward(real.GetProgramInfo, program, what, size, value, returned);
}
Int clGetProgramBuildInfo(Object program, Object device, QUERY) {
  return forward(real.GetProgramBuildInfo, program, device, what, size, value, returned);
}
Int clGetKernelInfo(Object kernel, QUERY) {
  return forward(real.GetKernelInfo, kernel, what, size, value, returned);
}
Int clGetKernelWorkGroupInfo(Object kernel, Object device, QUERY) {
  const Int code =
      forward(real.GetKernelWorkGroupInfo, kernel, device, what, size, value, returned);
  if (what == kKernelGroupSize && gpu()) override_size(gpu()->kernel_group_size, value);
  if (what == kKernelGroupSize) override_size(state.max_kernel_group_size, value);
  return code;
}
Int clGetEventInfo(Object event, QUERY) {
  const Int code = forward(real.GetEventInfo, event, what, size, value, returned);
  const std::lock_guard lock(mutex);
  const auto launch = launch_numbers.find(event);
  if (launch != launch_numbers.end() && launch->second == state.kill_at)
    *static_cast<Int*>(value) = kOutOfResources;
  return code;
}
Int clGetEventProfilingInfo(Object event, QUERY) {
  return forward(real.GetEventProfilingInfo, event, what, size, value, returned);
}

Object clCreateContext(const intptr_t* properties, Uint count, const Object* devices, void* notify,
                       void* user, Int* code) {
  state.low_priorities += properties && properties[0] == 0x40C9 && properties[1] == 0x40CC;
  return create(code, real.CreateContext, nullptr, count, devices, notify, user);
}
Object clCreateCommandQueue(Object context, Object device, Bits properties, Int* code) {
  Object queue = create(code, real.CreateCommandQueue, context, device, properties);
  const std::lock_guard lock(mutex);
  contexts[queue] = context;
  return queue;
}
Object clCreateCommandQueueWithProperties(Object context, Object device, const Bits* list,
                                          Int* code) {
  state.low_priorities += list[2] == 0x1096 && list[3] == 4;
  return clCreateCommandQueue(context, device, list[1], code);
}
void* clGetExtensionFunctionAddressForPlatform(Object, const char* name) {
  const bool is_import = state.imports && std::strcmp(name, "clImportMemoryARM") == 0;
  return is_import ? reinterpret_cast<void*>(&import_memory) : nullptr;
}
Object clCreateBuffer(Object context, Bits flags, size_t size, void* host, Int* code) {
  const auto limits = gpu();
  if (limits && size > limits->max_allocation_bytes) {
    *code = refuse(phone::kInvalidBufferSize);
    return nullptr;
  }
  const Allocation allocation{static_cast<int64_t>(size), 0, 0, (flags & kReadOnly) != 0};
  if (!limits || !(flags & kAllocHostPointer)) {
    return record(create(code, real.CreateBuffer, context, flags, size, host), allocation);
  }
  // A phone maps whole pages, so a direct read can land in them.
  void* pages = std::aligned_alloc(4096, (size + 4095) / 4096 * 4096);
  Object buffer = create(code, real.CreateBuffer, context,
                         (flags & ~kAllocHostPointer) | kUseHostPointer, size, pages);
  if (!buffer) std::free(pages);
  if (buffer)
    on_destruction(
        buffer, [](Object, void* block) { std::free(block); }, pages);
  return record(buffer, allocation);
}
Object clCreateImage(Object context, Bits flags, const ImageFormat* format,
                     const ImageDescription* image, void* host, Int* code) {
  const size_t texel = format->channel_type == kUnorm8 ? 4 : format->channel_type == kHalf ? 8 : 16;
  const auto limits = gpu();
  Object buffer = image->buffer;
  ImageDescription described = *image;
  const bool is_emulated = limits && image->type != kImage1dBuffer;
  if (is_emulated) {
    *code = judge_image(*limits, *image, texel, buffer ? allocation_of(buffer).size_bytes : 0);
    if (buffer && state.refuse_views) *code = phone::kInvalidOperation;
    if (*code != 0) {
      refuse(*code);
      return nullptr;
    }
    described.buffer = nullptr;  // The view is an image of its own, which each unmap updates.
    described.row_pitch = 0;
  }
  const size_t size = buffer ? 0 : image->width * image->height * texel;
  Object made =
      record(create(code, real.CreateImage, context, flags, format, &described, host),
             {static_cast<int64_t>(size), image->width, image->height, true, false, buffer});
  if (made && buffer && is_emulated) {
    const std::lock_guard lock(mutex);
    allocations.at(buffer).partner = made;
    allocations.at(buffer).row_bytes = image->width * texel;
  }
  return made;
}
Object clCreateProgramWithSource(Object context, Uint count, const char** texts,
                                 const size_t* lengths, Int* code) {
  ++state.source_builds;
  return create(code, real.CreateProgramWithSource, context, count, texts, lengths);
}
Object clCreateProgramWithBinary(Object context, Uint count, const Object* devices,
                                 const size_t* sizes, const char** binaries, Int* statuses,
                                 Int* code) {
  if (const char* other = "__kernel void other() {}"; state.stale_binaries) {
    return create(code, real.CreateProgramWithSource, context, 1, &other, nullptr);
  }
  return create(code, real.CreateProgramWithBinary, context, count, devices, sizes, binaries,
                statuses);
}
Int clBuildProgram(Object program, Uint count, const Object* devices, const char* options,
                   void* notify, void* user) {
  return forward(real.BuildProgram, program, count, devices, options, notify, user);
}
Object clCreateKernel(Object program, const char* name, Int* code) {
  return create(code, real.CreateKernel, program, name);
}
Int clSetKernelArg(Object kernel, Uint index, size_t size, const void* value) {
  ++state.arguments;
  if (size == sizeof(Object)) {
    const std::lock_guard lock(mutex);
    memory_arguments[kernel][index] = *static_cast<const Object*>(value);
  }
  return forward(real.SetKernelArg, kernel, index, size, value);
}

// A kernel whose name starts with FLASHMEM_SPY_CORRUPTS stores nothing, and reports success.
static bool is_corrupted(Object kernel) {
  constexpr Uint kKernelName = 0x1190;
  static const char* const start = std::getenv("FLASHMEM_SPY_CORRUPTS");
  char name[256] = "";
  return start && real.GetKernelInfo(kernel, kKernelName, sizeof name, name, nullptr) == 0 &&
         std::string_view(name).rfind(start, 0) == 0;
}

Int clEnqueueNDRangeKernel(Object queue, Object kernel, Uint rank, const size_t* offset,
                           const size_t* items, const size_t* group, EVENTS) {
  if (const auto limits = gpu()) {
    if (const Int code = judge_launch(*limits, kernel, *group)) return refuse(code);
  }
  const Int code = enqueue(queue, state.launch_delay_us, count, after, done, [&](auto... events) {
    if (state.imports) refresh_imported_views(queue, kernel, count, after);
    if (state.launches + 1 == state.kill_at || is_corrupted(kernel))
      return marker(queue, events...);
    return real.EnqueueNDRangeKernel(queue, kernel, rank, offset, items, group, events...);
  });
  if (code != 0) return code;
  const std::lock_guard lock(mutex);
  launch_queue = queue;
  raise_to(state.most_queued, ++state.launches - launches_waited);
  if (done) {
    ++state.launch_events;
    launch_numbers[*done] = state.launches;
  }
  return code;
}
Int clEnqueueReadBuffer(Object queue, Object memory, Uint blocking, size_t offset, size_t size,
                        void* to, EVENTS) {
  return enqueue(queue, 0, count, after, done, [&](auto... events) {
    return real.EnqueueReadBuffer(queue, memory, blocking, offset, size, to, events...);
  });
}
Int clEnqueueWriteBuffer(Object queue, Object memory, Uint blocking, size_t offset, size_t size,
                         const void* from, EVENTS) {
  return enqueue(queue, state.upload_delay_us, count, after, done, [&](auto... events) {
    poison(queue, memory, count, after);
    if (allocation_of(memory).is_slot) state.copied_bytes += static_cast<int64_t>(size);
    return real.EnqueueWriteBuffer(queue, memory, blocking, offset, size, from, events...);
  });
}
Int clEnqueueWriteImage(Object queue, Object image, Uint blocking, const size_t* origin,
                        const size_t* region, size_t row, size_t slice, const void* from, EVENTS) {
  return enqueue(queue, state.upload_delay_us, count, after, done, [&](auto... events) {
    poison(queue, image, count, after);
    const Allocation target = allocation_of(image);
    state.copied_bytes += static_cast<int64_t>(target.size_bytes / target.height * region[1]);
    return real.EnqueueWriteImage(queue, image, blocking, origin, region, row, slice, from,
                                  events...);
  });
}
Int clEnqueueFillBuffer(Object queue, Object memory, const void* pattern, size_t pattern_size,
                        size_t offset, size_t size, EVENTS) {
  return enqueue(queue, 0, count, after, done, [&](auto... events) {
    return real.EnqueueFillBuffer(queue, memory, pattern, pattern_size, offset, size, events...);
  });
}
void* clEnqueueMapBuffer(Object queue, Object memory, Uint blocking, Bits flags, size_t offset,
                         size_t size, EVENTS, Int* code) {
  if (allocation_of(memory).is_imported) {
    *code = refuse(phone::kInvalidOperation);
    return nullptr;
  }
  void* address = create(code, real.EnqueueMapBuffer, queue, memory, blocking, flags, offset, size,
                         count, after, done);
  if (!address) return nullptr;
  if (state.poison && flags == kMapOverwrite) std::memset(address, 0x47, size);
  const std::lock_guard lock(mutex);
  allocations.at(memory).mapped[address] = {offset, size};
  return address;
}
Int clEnqueueUnmapMemObject(Object queue, Object memory, void* mapped, EVENTS) {
  const Allocation buffer = allocation_of(memory);
  const auto unmap = [&](Uint waits, const Object* list, Object* event) {
    {
      const std::lock_guard lock(mutex);
      allocations.at(memory).mapped.erase(mapped);
    }
    --state.objects;
    if (!buffer.partner)
      return real.EnqueueUnmapMemObject(queue, memory, mapped, waits, list, event);
    real.EnqueueUnmapMemObject(queue, memory, mapped, waits, list, nullptr);
    const auto [offset, size] = buffer.mapped.at(mapped);
    const std::array<size_t, 3> origin{0, offset / buffer.row_bytes, 0};
    const std::array<size_t, 3> region{allocation_of(buffer.partner).width, size / buffer.row_bytes,
                                       1};
    return copy_to_image(queue, memory, buffer.partner, offset, origin.data(), region.data(), 0,
                         nullptr, event);
  };
  // An unmap that is clean-up cannot fail, any more than a release.
  const bool may_fail = buffer.is_slot && !state.stay_failed;
  return enqueue(queue, buffer.is_slot ? state.upload_delay_us.load() : 0, count, after, done,
                 unmap, may_fail);
}

Int clWaitForEvents(Uint count, const Object* events) {
  const Int code = await(real.WaitForEvents, count, events);
  const std::lock_guard lock(mutex);
  const auto launch = launch_numbers.find(events[0]);
  if (launch != launch_numbers.end()) launches_waited = std::max(launches_waited, launch->second);
  return code;
}
Int clFinish(Object queue) {
  const Int code = await(real.Finish, queue);
  const std::lock_guard lock(mutex);
  if (queue == launch_queue) launches_waited = state.launches;
  return code;
}
Int clFlush(Object queue) {
  ++state.flushes;
  return forward(real.Flush, queue);
}

Int clRetainEvent(Object event) {
  const Int code = forward(real.RetainEvent, event);
  if (code == 0) ++state.objects;
  return code;
}
Int clReleaseEvent(Object event) {
  {
    const std::lock_guard lock(mutex);
    launch_numbers.erase(event);
  }
  return release(real.ReleaseEvent, event);
}
Int clReleaseMemObject(Object memory) {
  {
    const std::lock_guard lock(mutex);
    state.device_bytes -= allocations.extract(memory).mapped().size_bytes;
  }
  return release(real.ReleaseMemObject, memory);
}
Int clReleaseKernel(Object kernel) {
  {
    const std::lock_guard lock(mutex);
    memory_arguments.erase(kernel);
  }
  return release(real.ReleaseKernel, kernel);
}
Int clReleaseProgram(Object program) { return release(real.ReleaseProgram, program); }
Int clReleaseCommandQueue(Object queue) { return release(real.ReleaseCommandQueue, queue); }
Int clReleaseContext(Object context) { return release(real.ReleaseContext, context); }

}  // extern "C"
