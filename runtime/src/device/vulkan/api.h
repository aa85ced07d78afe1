// Vulkan's functions, found with dlopen, and their failures as errors.
#pragma once

#include "device/vulkan/types.h"

namespace flashmem::vk {

// The first parameter of each is a Dispatchable.
// clang-format off
#define FLASHMEM_VK_OBJECT(F, name, info) \
  F(Result, Create##name, const info*, const void*, Object*) \
  F(void, Destroy##name, Object, const void*)

#define FLASHMEM_VK_FUNCTIONS(F) \
  F(Result, EnumeratePhysicalDevices, uint32_t*, Dispatchable*) \
  F(Result, EnumerateDeviceExtensionProperties, const char*, uint32_t*, ExtensionProperties*) \
  F(void, GetPhysicalDeviceProperties, PhysicalDeviceProperties*) \
  F(void, GetPhysicalDeviceProperties2, PhysicalDeviceProperties2*) \
  F(void, GetPhysicalDeviceFeatures2, PhysicalDeviceFeatures2*) \
  F(void, GetPhysicalDeviceMemoryProperties, PhysicalDeviceMemoryProperties*) \
  F(void, GetPhysicalDeviceQueueFamilyProperties, uint32_t*, QueueFamilyProperties*) \
  F(void, GetPhysicalDeviceFormatProperties, uint32_t, FormatProperties*) \
  F(Result, CreateDevice, const DeviceCreateInfo*, const void*, Dispatchable*) \
  F(void, DestroyDevice, const void*) \
  F(void, GetDeviceQueue, uint32_t, uint32_t, Dispatchable*) \
  F(Result, AllocateMemory, const MemoryAllocateInfo*, const void*, Object*) \
  F(void, FreeMemory, Object, const void*) \
  F(Result, MapMemory, Object, uint64_t, uint64_t, Flags, void**) \
  FLASHMEM_VK_OBJECT(F, Buffer, BufferCreateInfo) \
  FLASHMEM_VK_OBJECT(F, BufferView, BufferViewCreateInfo) \
  FLASHMEM_VK_OBJECT(F, Image, ImageCreateInfo) \
  FLASHMEM_VK_OBJECT(F, ImageView, ImageViewCreateInfo) \
  FLASHMEM_VK_OBJECT(F, ShaderModule, ShaderModuleCreateInfo) \
  FLASHMEM_VK_OBJECT(F, PipelineCache, PipelineCacheCreateInfo) \
  FLASHMEM_VK_OBJECT(F, PipelineLayout, PipelineLayoutCreateInfo) \
  FLASHMEM_VK_OBJECT(F, DescriptorSetLayout, DescriptorSetLayoutCreateInfo) \
  FLASHMEM_VK_OBJECT(F, DescriptorPool, DescriptorPoolCreateInfo) \
  FLASHMEM_VK_OBJECT(F, CommandPool, CommandPoolCreateInfo) \
  FLASHMEM_VK_OBJECT(F, Fence, FenceCreateInfo) \
  FLASHMEM_VK_OBJECT(F, Semaphore, SemaphoreCreateInfo) \
  FLASHMEM_VK_OBJECT(F, QueryPool, QueryPoolCreateInfo) \
  F(void, GetBufferMemoryRequirements, Object, MemoryRequirements*) \
  F(void, GetImageMemoryRequirements, Object, MemoryRequirements*) \
  F(void, GetImageSubresourceLayout, Object, const ImageSubresource*, SubresourceLayout*) \
  F(Result, BindBufferMemory, Object, Object, uint64_t) \
  F(Result, BindImageMemory, Object, Object, uint64_t) \
  F(Result, CreateComputePipelines, Object, uint32_t, const ComputePipelineCreateInfo*, \
    const void*, Object*) \
  F(void, DestroyPipeline, Object, const void*) \
  F(Result, GetPipelineCacheData, Object, size_t*, void*) \
  F(Result, ResetDescriptorPool, Object, Flags) \
  F(Result, AllocateDescriptorSets, const DescriptorSetAllocateInfo*, Object*) \
  F(void, UpdateDescriptorSets, uint32_t, const WriteDescriptorSet*, uint32_t, const void*) \
  F(Result, AllocateCommandBuffers, const CommandBufferAllocateInfo*, Dispatchable*) \
  F(Result, ResetCommandBuffer, Flags) \
  F(Result, BeginCommandBuffer, const CommandBufferBeginInfo*) \
  F(Result, EndCommandBuffer) \
  F(void, CmdBindPipeline, uint32_t, Object) \
  F(void, CmdBindDescriptorSets, uint32_t, Object, uint32_t, uint32_t, const Object*, uint32_t, \
    const uint32_t*) \
  F(void, CmdPushConstants, Object, Flags, uint32_t, uint32_t, const void*) \
  F(void, CmdDispatch, uint32_t, uint32_t, uint32_t) \
  F(void, CmdCopyBuffer, Object, Object, uint32_t, const BufferCopy*) \
  F(void, CmdCopyBufferToImage, Object, Object, uint32_t, uint32_t, const BufferImageCopy*) \
  F(void, CmdFillBuffer, Object, uint64_t, uint64_t, uint32_t) \
  F(void, CmdPipelineBarrier, Flags, Flags, Flags, uint32_t, const MemoryBarrier*, uint32_t, \
    const void*, uint32_t, const ImageMemoryBarrier*) \
  F(void, CmdResetQueryPool, Object, uint32_t, uint32_t) \
  F(void, CmdWriteTimestamp, Flags, Object, uint32_t) \
  F(Result, GetQueryPoolResults, Object, uint32_t, uint32_t, size_t, void*, uint64_t, Flags) \
  F(Result, QueueSubmit, uint32_t, const SubmitInfo*, Object) \
  F(Result, WaitForFences, uint32_t, const Object*, uint32_t, uint64_t) \
  F(Result, ResetFences, uint32_t, const Object*) \
  F(void, ResetQueryPoolEXT, Object, uint32_t, uint32_t) \
  F(Result, GetMemoryHostPointerPropertiesEXT, Flags, const void*, MemoryHostPointerPropertiesEXT*)
// clang-format on

// A function of an extension is null unless some device has that.
struct Api {
#define FLASHMEM_VK_FIELD(result, name, ...) result (*name)(Dispatchable, ##__VA_ARGS__);
  FLASHMEM_VK_FUNCTIONS(FLASHMEM_VK_FIELD)
#undef FLASHMEM_VK_FIELD
  Dispatchable instance;
};

// Loads the library and makes the process's instance, once that has worked.
const Api& api();

void check(Result code, const char* action);

}  // namespace flashmem::vk
