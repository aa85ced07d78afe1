// A Vulkan loader that forwards to the system's, and counts and fails calls on the way. It can act
// as the least device that Android allows, or as a card with a copy engine. That card runs nothing
// until something waits for it, so a wait that is missing gives a wrong answer. In every role
// the dispatches between two barriers run last to first, so a barrier that is missing does too.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/format.h"
#include "device/vulkan/api.h"
#include "spy.h"

using namespace flashmem::vk;

namespace {

enum Role : int64_t { kItself, kBaseline, kCard };

// tests/vulkan/spy.py mirrors this.
struct State : SpyState {
  std::atomic<int64_t> role;           // Starts as FLASHMEM_SPY_ROLE gives it.
  std::atomic<int64_t> padding_bytes;  // Added to each image.
  // Pads as much as a package allows for. Or FLASHMEM_SPY_PADS.
  std::atomic<int64_t> takes_allowance;
  // The compiler rejects each kernel that reads an image, or keeps it waiting until this is 0.
  std::atomic<int64_t> rejects_readers, holds_readers;
  std::atomic<int64_t> recordings, reordered, skip_barriers, imported;
  // How long each submission takes, how many held several copies to images, and whether those fail.
  std::atomic<int64_t> submission_us, shared_submissions, fails_shared;
  char only[64];  // Unless empty, `calls` counts this function alone.
} state;

const bool configured = [] {
  if (const char* role = std::getenv("FLASHMEM_SPY_ROLE")) state.role = std::atoi(role);
  state.imports = 1;
  state.takes_allowance = std::getenv("FLASHMEM_SPY_PADS") != nullptr;
  return true;
}();

constexpr uint64_t kStepBytes = 64 << 10;
thread_local uint64_t tiled_bytes;  // Of the image that was made last.

Api real;
std::recursive_mutex mutex;
std::map<Object, int64_t> blocks;

struct Held {
  Dispatchable buffer;
  Object fence, wait, signal;
  uint64_t wait_value, signal_value;
};
struct Queue {
  Dispatchable real;
  std::deque<Held> held;
};
std::map<std::pair<Dispatchable, uint32_t>, Queue> queues;
std::map<Object, uint64_t> released;  // By semaphore.

// Submits a queue's commands up to the first that is wanted, each after all that it waits for.
void release(const std::function<bool(const Held&)>& is_wanted) {
  for (auto& [_, queue] : queues) {
    bool goes_on = std::any_of(queue.held.begin(), queue.held.end(), is_wanted);
    while (goes_on) {
      const Held next = queue.held.front();
      queue.held.pop_front();
      if (next.wait && released[next.wait] < next.wait_value) {
        release([&](const Held& other) {
          return other.signal == next.wait && other.signal_value >= next.wait_value;
        });
      }
      SubmitInfo info;
      info.pCommandBuffers = &next.buffer;
      real.QueueSubmit(queue.real, 1, &info, next.fence);
      released[next.signal] = next.signal_value;
      goes_on = !is_wanted(next);
    }
  }
}

template <auto Function>
struct Tag {};

template <auto Function, typename... Arguments>
auto act(Tag<Function>, Arguments... arguments) {
  return (real.*Function)(arguments...);
}

Result act(Tag<&Api::EnumerateDeviceExtensionProperties>, Dispatchable device, const char* layer,
           uint32_t* count, ExtensionProperties* found) {
  if (state.role != kBaseline)
    return real.EnumerateDeviceExtensionProperties(device, layer, count, found);
  *count = 0;
  return 0;
}

void act(Tag<&Api::GetPhysicalDeviceProperties2>, Dispatchable device,
         PhysicalDeviceProperties2* all) {
  real.GetPhysicalDeviceProperties2(device, all);
  if (state.role == kCard) all->properties.deviceType = kPhysicalDeviceTypeDiscreteGpu;
  if (state.role != kBaseline) return;
  PhysicalDeviceLimits& limits = all->properties.limits;
  limits.maxImageDimension2D = 4096;
  limits.maxPerStageDescriptorStorageBuffers = 4;
  limits.maxPerStageDescriptorSampledImages = 16;
  limits.maxComputeSharedMemorySize = 16 << 10;
  limits.maxComputeWorkGroupInvocations = 256;
  limits.maxComputeWorkGroupCount[0] = 3;  // Instead of 65,535, which no test would reach.
  for (auto* link = static_cast<const PhysicalDeviceSubgroupProperties*>(all->pNext); link;
       link = static_cast<const PhysicalDeviceSubgroupProperties*>(link->pNext)) {
    if (link->sType != PhysicalDeviceSubgroupProperties().sType) continue;
    const_cast<PhysicalDeviceSubgroupProperties*>(link)->supportedOperations = 1;
  }
}

void act(Tag<&Api::GetPhysicalDeviceQueueFamilyProperties>, Dispatchable device, uint32_t* count,
         QueueFamilyProperties* families) {
  real.GetPhysicalDeviceQueueFamilyProperties(device, count, families);
  if (state.role != kCard) return;
  *count = 2;
  families[1] = families[0];
  families[1].queueFlags = kQueueTransfer;
}

Result act(Tag<&Api::CreateDevice>, Dispatchable physical, const DeviceCreateInfo* given,
           const void* allocator, Dispatchable* device) {
  DeviceCreateInfo info = *given;
  info.queueCreateInfoCount = 1;
  return real.CreateDevice(physical, &info, allocator, device);
}

void act(Tag<&Api::GetDeviceQueue>, Dispatchable device, uint32_t family, uint32_t,
         Dispatchable* found) {
  const std::lock_guard lock(mutex);
  Queue& queue = queues[{device, family}];
  real.GetDeviceQueue(device, 0, 0, &queue.real);
  *found = &queue;
}

Result act(Tag<&Api::CreateCommandPool>, Dispatchable device, const CommandPoolCreateInfo*,
           const void* allocator, Object* pool) {
  const CommandPoolCreateInfo info;
  return real.CreateCommandPool(device, &info, allocator, pool);
}

void act(Tag<&Api::DestroySemaphore>, Dispatchable device, Object semaphore,
         const void* allocator) {
  const std::lock_guard lock(mutex);
  released.erase(semaphore);
  real.DestroySemaphore(device, semaphore, allocator);
}

template <typename Info>
Info unshared(Info info) {
  info.sharingMode = 0;
  return info;
}

Result act(Tag<&Api::CreateBuffer>, Dispatchable device, const BufferCreateInfo* given,
           const void* allocator, Object* made) {
  const BufferCreateInfo info = unshared(*given);
  return real.CreateBuffer(device, &info, allocator, made);
}

Result act(Tag<&Api::CreateImage>, Dispatchable device, const ImageCreateInfo* given,
           const void* allocator, Object* made) {
  const ImageCreateInfo info = unshared(*given);
  const auto [width, rows, depth] = info.extent;
  const uint64_t tile_rows = rows > 64 ? 128 : rows > 32 ? 64 : rows > 16 ? 32 : 16;
  const uint64_t texel_bytes = info.format == kFormatR8g8b8a8Unorm        ? 4
                               : info.format == kFormatR16g16b16a16Sfloat ? 8
                                                                          : 16;
  tiled_bytes = flashmem::round_up(rows, tile_rows) * flashmem::round_up(width, 64) * texel_bytes;
  return real.CreateImage(device, &info, allocator, made);
}

void act(Tag<&Api::GetImageMemoryRequirements>, Dispatchable device, Object image,
         MemoryRequirements* needs) {
  real.GetImageMemoryRequirements(device, image, needs);
  if (state.takes_allowance)
    *needs = {flashmem::round_up(tiled_bytes, kStepBytes), kStepBytes, needs->memoryTypeBits};
  needs->size += state.padding_bytes;
}

void act(Tag<&Api::GetBufferMemoryRequirements>, Dispatchable device, Object buffer,
         MemoryRequirements* needs) {
  real.GetBufferMemoryRequirements(device, buffer, needs);
  if (state.takes_allowance) needs->alignment = kStepBytes;
}

Result act(Tag<&Api::AllocateMemory>, Dispatchable device, const MemoryAllocateInfo* info,
           const void* allocator, Object* made) {
  const std::lock_guard lock(mutex);
  const Result result = real.AllocateMemory(device, info, allocator, made);
  state.device_bytes += blocks[*made] = static_cast<int64_t>(info->allocationSize);
  state.peak_bytes = std::max<int64_t>(state.peak_bytes, state.device_bytes);
  ++state.allocations;
  state.imported += info->pNext != nullptr;
  if (const auto note = state.on_allocation.load()) note();
  return result;
}

void act(Tag<&Api::FreeMemory>, Dispatchable device, Object memory, const void* allocator) {
  const std::lock_guard lock(mutex);
  state.device_bytes -= blocks.extract(memory).mapped();
  real.FreeMemory(device, memory, allocator);
}

thread_local bool reads_image;  // Of the kernel that this thread builds.

Result act(Tag<&Api::CreateDescriptorSetLayout>, Dispatchable device,
           const DescriptorSetLayoutCreateInfo* info, const void* allocator, Object* made) {
  reads_image = std::any_of(info->pBindings, info->pBindings + info->bindingCount, [](auto each) {
    return each.descriptorType == kDescriptorTypeSampledImage;
  });
  return real.CreateDescriptorSetLayout(device, info, allocator, made);
}

Result act(Tag<&Api::CreateComputePipelines>, Dispatchable device, Object cache, uint32_t count,
           const ComputePipelineCreateInfo* info, const void* allocator, Object* made) {
  constexpr Result kUnknown = -13;
  ++state.source_builds;
  while (reads_image && state.holds_readers) usleep(1000);
  if (reads_image && state.rejects_readers) return kUnknown;
  return real.CreateComputePipelines(device, cache, count, info, allocator, made);
}

struct Dispatched {
  Object pipeline, layout, set;
  std::string constants;
  uint32_t groups;
};
// One thread records a command buffer from its beginning to its end.
thread_local Dispatched bound;
thread_local std::vector<Dispatched> unordered;
thread_local int image_copies;  // That have been recorded, and not submitted.

Result act(Tag<&Api::BeginCommandBuffer>, Dispatchable buffer, const CommandBufferBeginInfo* info) {
  ++state.recordings;
  unordered.clear();  // The last recording may have failed.
  image_copies = 0;
  return real.BeginCommandBuffer(buffer, info);
}

template <typename... Arguments>
void act(Tag<&Api::CmdCopyBufferToImage>, Arguments... arguments) {
  ++image_copies;
  real.CmdCopyBufferToImage(arguments...);
}

void act(Tag<&Api::CmdBindPipeline>, Dispatchable, uint32_t, Object pipeline) {
  bound.pipeline = pipeline;
}

void act(Tag<&Api::CmdBindDescriptorSets>, Dispatchable, uint32_t, Object layout, uint32_t,
         uint32_t, const Object* set, uint32_t, const uint32_t*) {
  bound.layout = layout;
  bound.set = *set;
}

void act(Tag<&Api::CmdPushConstants>, Dispatchable, Object, Flags, uint32_t, uint32_t size_bytes,
         const void* data) {
  bound.constants.assign(static_cast<const char*>(data), size_bytes);
}

void act(Tag<&Api::CmdDispatch>, Dispatchable, uint32_t x, uint32_t, uint32_t) {
  ++state.launches;
  state.refusals += state.role == kBaseline && x > 3;
  state.reordered += !unordered.empty();
  bound.groups = x;
  unordered.push_back(bound);
}

void record_unordered(Dispatchable buffer) {
  for (; !unordered.empty(); unordered.pop_back()) {
    const auto& [pipeline, layout, set, constants, groups] = unordered.back();
    real.CmdBindPipeline(buffer, kPipelineBindPointCompute, pipeline);
    real.CmdBindDescriptorSets(buffer, kPipelineBindPointCompute, layout, 0, 1, &set, 0, nullptr);
    real.CmdPushConstants(buffer, layout, kShaderStageCompute, 0, constants.size(),
                          constants.data());
    real.CmdDispatch(buffer, groups, 1, 1);
  }
}

void act(Tag<&Api::CmdWriteTimestamp>, Dispatchable buffer, Flags stage, Object pool,
         uint32_t query) {
  record_unordered(buffer);
  real.CmdWriteTimestamp(buffer, stage, pool, query);
}

template <typename... Rest>
void act(Tag<&Api::CmdCopyBuffer>, Dispatchable buffer, Rest... rest) {
  record_unordered(buffer);
  real.CmdCopyBuffer(buffer, rest...);
}

Result act(Tag<&Api::EndCommandBuffer>, Dispatchable buffer) {
  record_unordered(buffer);
  return real.EndCommandBuffer(buffer);
}

template <typename... Rest>
void act(Tag<&Api::CmdPipelineBarrier>, Dispatchable buffer, Flags from, Flags to, Flags flags,
         uint32_t count, Rest... rest) {
  if (state.skip_barriers && count != 0) return;
  record_unordered(buffer);
  real.CmdPipelineBarrier(buffer, from, to, flags, count, rest...);
}

Result act(Tag<&Api::QueueSubmit>, Dispatchable given, uint32_t, const SubmitInfo* info,
           Object fence) {
  if (state.submission_us != 0) usleep(state.submission_us);
  if (std::exchange(image_copies, 0) > 1) {
    if (state.fails_shared) return kErrorOutOfDeviceMemory;
    ++state.shared_submissions;
  }
  const std::lock_guard lock(mutex);
  Queue& queue = *static_cast<Queue*>(given);
  ++state.flushes;
  const auto* values = static_cast<const TimelineSemaphoreSubmitInfo*>(info->pNext);
  if (!values) return real.QueueSubmit(queue.real, 1, info, fence);
  queue.held.push_back(
      {*info->pCommandBuffers, fence, info->waitSemaphoreCount ? *info->pWaitSemaphores : 0,
       *info->pSignalSemaphores, *values->pWaitSemaphoreValues, *values->pSignalSemaphoreValues});
  return 0;
}

Result act(Tag<&Api::WaitForFences>, Dispatchable device, uint32_t count, const Object* fence,
           uint32_t all, uint64_t) {
  {
    const std::lock_guard lock(mutex);
    ++state.waits;
    release([&](const Held& each) { return each.fence == *fence; });
  }
  return real.WaitForFences(device, count, fence, all, UINT64_MAX);
}

bool strikes(std::string_view name) {
  if (state.only[0] && name != state.only) return false;
  const int64_t number = ++state.calls, at = state.fail_at;
  return at != 0 && (number == at || (number > at && state.stay_failed));
}

template <auto Function, typename Type>
struct Forwarder;
template <auto Function, typename Returned, typename... Arguments>
struct Forwarder<Function, Returned (*)(Arguments...)> {
  static inline std::string_view name;

  static Returned call(Arguments... arguments) {
    const auto starts = [](std::string_view with) { return name.substr(2, with.size()) == with; };
    if constexpr (std::is_void_v<Returned>) {
      state.objects -= starts("Destroy") || starts("Free");
      act(Tag<Function>(), arguments...);
    } else {
      const bool fails = strikes(name);
      // What a lost device was running has ended by the time that a wait says so.
      const Result result = !fails || starts("Wait") ? act(Tag<Function>(), arguments...) : 0;
      if (fails) return state.stay_failed ? kErrorDeviceLost : kErrorOutOfDeviceMemory;
      state.objects += result == 0 && (starts("Create") || starts("AllocateMemory"));
      return result;
    }
  }
};

}  // namespace

extern "C" SpyState* spy_state() { return &state; }

extern "C" void* vkGetInstanceProcAddr(Dispatchable instance, const char* wanted) {
  static const auto find = reinterpret_cast<void* (*)(Dispatchable, const char*)>(
      dlsym(dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL), "vkGetInstanceProcAddr"));
#define FORWARD(result, function, ...)                                                 \
  if (std::strcmp(wanted, "vk" #function) == 0) {                                      \
    using Own = Forwarder<&Api::function, decltype(Api::function)>;                    \
    real.function = reinterpret_cast<decltype(Api::function)>(find(instance, wanted)); \
    Own::name = "vk" #function;                                                        \
    return reinterpret_cast<void*>(&Own::call);                                        \
  }
  FLASHMEM_VK_FUNCTIONS(FORWARD)
  return find(instance, wanted);
}
