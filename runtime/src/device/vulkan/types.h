// The part of Vulkan 1.1's types that the runtime uses, so that it builds with no SDK. Names are
// those of the specification, and a test compares every layout and number with its header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flashmem::vk {

using Result = int32_t;
using Flags = uint32_t;
using Dispatchable = void*;
using Object = uint64_t;

constexpr Result kTimeout = 2, kErrorOutOfHostMemory = -1, kErrorOutOfDeviceMemory = -2,
                 kErrorDeviceLost = -4, kErrorTooManyObjects = -10;
constexpr uint32_t kApiVersion11 = 0x401000, kQueueFamilyIgnored = ~0U;
constexpr uint64_t kWholeSize = ~uint64_t{0};
constexpr uint32_t kPhysicalDeviceTypeIntegratedGpu = 1, kPhysicalDeviceTypeDiscreteGpu = 2,
                   kPhysicalDeviceTypeCpu = 4;
constexpr uint32_t kQueueGlobalPriorityLowKhr = 128;
constexpr Flags kQueueGraphics = 1, kQueueCompute = 2, kQueueTransfer = 4;
constexpr Flags kMemoryPropertyDeviceLocal = 1, kMemoryPropertyHostVisible = 2,
                kMemoryPropertyHostCoherent = 4, kMemoryPropertyHostCached = 8;
constexpr Flags kBufferUsageTransferSrc = 1, kBufferUsageTransferDst = 2,
                kBufferUsageUniformTexelBuffer = 4, kBufferUsageStorageBuffer = 0x20;
constexpr Flags kImageUsageTransferDst = 2, kImageUsageSampled = 4, kImageUsageStorage = 8;
constexpr Flags kFormatFeatureSampledImage = 1, kImageAspectColor = 1, kShaderStageCompute = 0x20;
constexpr Flags kPipelineStageComputeShader = 0x800, kPipelineStageTransfer = 0x1000,
                kPipelineStageBottomOfPipe = 0x2000, kPipelineStageHost = 0x4000;
constexpr Flags kAccessShaderRead = 0x20, kAccessShaderWrite = 0x40, kAccessTransferRead = 0x800,
                kAccessTransferWrite = 0x1000, kAccessHostRead = 0x2000;
constexpr Flags kExternalMemoryHandleTypeHostAllocation = 0x80, kSubgroupFeatureArithmetic = 4;
constexpr Flags kCommandPoolCreateResetCommandBuffer = 2, kQueryResult64 = 1, kQueryResultWait = 2;
constexpr uint32_t kFormatR8g8b8a8Unorm = 37, kFormatR16g16b16a16Sfloat = 97,
                   kFormatR32g32b32a32Uint = 107, kFormatR32g32b32a32Sfloat = 109;
constexpr uint32_t kDescriptorTypeSampledImage = 2, kDescriptorTypeStorageImage = 3,
                   kDescriptorTypeUniformTexelBuffer = 4, kDescriptorTypeStorageBuffer = 7;
constexpr uint32_t kImageType2d = 1, kImageViewType2d = 1, kImageLayoutGeneral = 1,
                   kImageTilingLinear = 1, kSharingModeConcurrent = 1,
                   kPipelineBindPointCompute = 1, kQueryTypeTimestamp = 2,
                   kSemaphoreTypeTimeline = 1;

// Starts a struct that says its own type.
#define FLASHMEM_VK_TYPE(number) \
  uint32_t sType = number;       \
  const void* pNext = nullptr

struct ApplicationInfo {
  FLASHMEM_VK_TYPE(0);
  const char* pApplicationName{};
  uint32_t applicationVersion{};
  const char* pEngineName = "FlashMem";
  uint32_t engineVersion{}, apiVersion = kApiVersion11;
};
struct InstanceCreateInfo {
  FLASHMEM_VK_TYPE(1);
  Flags flags{};
  const ApplicationInfo* pApplicationInfo{};
  uint32_t enabledLayerCount{};
  const char* const* ppEnabledLayerNames{};
  uint32_t enabledExtensionCount{};
  const char* const* ppEnabledExtensionNames{};
};
struct ExtensionProperties {
  char extensionName[256];
  uint32_t specVersion;
};

struct PhysicalDeviceLimits {
  uint32_t maxImageDimension1D, maxImageDimension2D, unused1[3], maxTexelBufferElements, unused7,
      maxStorageBufferRange, unused2[4];
  uint64_t bufferImageGranularity;
  uint32_t unused3[5], maxPerStageDescriptorStorageBuffers, maxPerStageDescriptorSampledImages,
      unused4[33];
  uint32_t maxComputeSharedMemorySize, maxComputeWorkGroupCount[3], maxComputeWorkGroupInvocations,
      maxComputeWorkGroupSize[3], unused5[44];
  float timestampPeriod;
  uint32_t unused6[19];
};
struct PhysicalDeviceProperties {
  uint32_t apiVersion, driverVersion, vendorID, deviceID, deviceType;
  char deviceName[256];
  uint8_t pipelineCacheUUID[16];
  PhysicalDeviceLimits limits;
  uint32_t sparseProperties[5];
};
struct PhysicalDeviceProperties2 {
  FLASHMEM_VK_TYPE(1000059001);
  PhysicalDeviceProperties properties{};
};
struct PhysicalDeviceMaintenance3Properties {
  FLASHMEM_VK_TYPE(1000168000);
  uint32_t maxPerSetDescriptors{};
  uint64_t maxMemoryAllocationSize{};
};
struct PhysicalDeviceSubgroupProperties {
  FLASHMEM_VK_TYPE(1000094000);
  uint32_t subgroupSize{};
  Flags supportedStages{}, supportedOperations{}, quadOperationsInAllStages{};
};
struct PhysicalDeviceFloatControlsProperties {
  FLASHMEM_VK_TYPE(1000197000);
  uint32_t unused1[3]{}, shaderSignedZeroInfNanPreserveFloat32{}, unused2[13]{};
};
struct PhysicalDeviceExternalMemoryHostPropertiesEXT {
  FLASHMEM_VK_TYPE(1000178002);
  uint64_t minImportedHostPointerAlignment{};
};
struct PhysicalDeviceFeatures {
  uint32_t unused1[32], shaderStorageImageWriteWithoutFormat, unused2[22];
};
struct PhysicalDeviceFeatures2 {
  FLASHMEM_VK_TYPE(1000059000);
  PhysicalDeviceFeatures features{};
};
struct PhysicalDeviceShaderFloat16Int8Features {
  FLASHMEM_VK_TYPE(1000082000);
  uint32_t shaderFloat16{}, shaderInt8{};
};
struct PhysicalDeviceShaderIntegerDotProductFeatures {
  FLASHMEM_VK_TYPE(1000280000);
  uint32_t shaderIntegerDotProduct{};
};
struct PhysicalDeviceTimelineSemaphoreFeatures {
  FLASHMEM_VK_TYPE(1000207000);
  uint32_t timelineSemaphore{};
};
struct PhysicalDeviceHostQueryResetFeatures {
  FLASHMEM_VK_TYPE(1000261000);
  uint32_t hostQueryReset{};
};
struct Extent3D {
  uint32_t width, height, depth;
};
struct QueueFamilyProperties {
  Flags queueFlags;
  uint32_t queueCount, timestampValidBits;
  Extent3D minImageTransferGranularity;
};
struct MemoryType {
  Flags propertyFlags;
  uint32_t heapIndex;
};
struct MemoryHeap {
  uint64_t size;
  Flags flags;
};
struct PhysicalDeviceMemoryProperties {
  uint32_t memoryTypeCount;
  MemoryType memoryTypes[32];
  uint32_t memoryHeapCount;
  MemoryHeap memoryHeaps[16];
};
struct FormatProperties {
  Flags linearTilingFeatures, optimalTilingFeatures, bufferFeatures;
};
struct DeviceQueueCreateInfo {
  FLASHMEM_VK_TYPE(2);
  Flags flags{};
  uint32_t queueFamilyIndex{}, queueCount{};
  const float* pQueuePriorities{};
};
struct DeviceQueueGlobalPriorityCreateInfoKHR {
  FLASHMEM_VK_TYPE(1000174000);
  uint32_t globalPriority = kQueueGlobalPriorityLowKhr;
};
struct DeviceCreateInfo {
  FLASHMEM_VK_TYPE(3);
  Flags flags{};
  uint32_t queueCreateInfoCount{};
  const DeviceQueueCreateInfo* pQueueCreateInfos{};
  uint32_t enabledLayerCount{};
  const char* const* ppEnabledLayerNames{};
  uint32_t enabledExtensionCount{};
  const char* const* ppEnabledExtensionNames{};
  const PhysicalDeviceFeatures* pEnabledFeatures{};
};

struct MemoryRequirements {
  uint64_t size, alignment;
  uint32_t memoryTypeBits;
};
struct MemoryAllocateInfo {
  FLASHMEM_VK_TYPE(5);
  uint64_t allocationSize{};
  uint32_t memoryTypeIndex{};
};
struct ImportMemoryHostPointerInfoEXT {
  FLASHMEM_VK_TYPE(1000178000);
  Flags handleType = kExternalMemoryHandleTypeHostAllocation;
  void* pHostPointer{};
};
struct MemoryHostPointerPropertiesEXT {
  FLASHMEM_VK_TYPE(1000178001);
  uint32_t memoryTypeBits{};
};
struct ExternalMemoryBufferCreateInfo {
  FLASHMEM_VK_TYPE(1000072000);
  Flags handleTypes = kExternalMemoryHandleTypeHostAllocation;
};
struct BufferCreateInfo {
  FLASHMEM_VK_TYPE(12);
  Flags flags{};
  uint64_t size{};
  Flags usage{};
  uint32_t sharingMode{}, queueFamilyIndexCount{};
  const uint32_t* pQueueFamilyIndices{};
};
struct ImageCreateInfo {
  FLASHMEM_VK_TYPE(14);
  Flags flags{};
  uint32_t imageType = kImageType2d, format{};
  Extent3D extent{};
  uint32_t mipLevels = 1, arrayLayers = 1, samples = 1, tiling{};
  Flags usage{};
  uint32_t sharingMode{}, queueFamilyIndexCount{};
  const uint32_t* pQueueFamilyIndices{};
  uint32_t initialLayout{};
};
struct ImageSubresource {
  Flags aspectMask = kImageAspectColor;
  uint32_t mipLevel{}, arrayLayer{};
};
struct ImageSubresourceLayers {
  Flags aspectMask = kImageAspectColor;
  uint32_t mipLevel{}, baseArrayLayer{}, layerCount = 1;
};
struct ImageSubresourceRange {
  Flags aspectMask = kImageAspectColor;
  uint32_t baseMipLevel{}, levelCount = 1, baseArrayLayer{}, layerCount = 1;
};
struct SubresourceLayout {
  uint64_t offset, size, rowPitch, arrayPitch, depthPitch;
};
struct BufferViewCreateInfo {
  FLASHMEM_VK_TYPE(13);
  Flags flags{};
  Object buffer{};
  uint32_t format{};
  uint64_t offset{}, range{};
};
struct ImageViewCreateInfo {
  FLASHMEM_VK_TYPE(15);
  Flags flags{};
  Object image{};
  uint32_t viewType = kImageViewType2d, format{}, components[4]{};
  ImageSubresourceRange subresourceRange;
};

struct ShaderModuleCreateInfo {
  FLASHMEM_VK_TYPE(16);
  Flags flags{};
  size_t codeSize{};
  const uint32_t* pCode{};
};
struct PipelineCacheCreateInfo {
  FLASHMEM_VK_TYPE(17);
  Flags flags{};
  size_t initialDataSize{};
  const void* pInitialData{};
};
struct PipelineShaderStageCreateInfo {
  FLASHMEM_VK_TYPE(18);
  Flags flags{}, stage = kShaderStageCompute;
  Object module{};
  const char* pName = "main";
  const void* pSpecializationInfo{};
};
struct ComputePipelineCreateInfo {
  FLASHMEM_VK_TYPE(29);
  Flags flags{};
  PipelineShaderStageCreateInfo stage;
  Object layout{}, basePipelineHandle{};
  int32_t basePipelineIndex{};
};
struct PushConstantRange {
  Flags stageFlags;
  uint32_t offset, size;
};
struct PipelineLayoutCreateInfo {
  FLASHMEM_VK_TYPE(30);
  Flags flags{};
  uint32_t setLayoutCount = 1;
  const Object* pSetLayouts{};
  uint32_t pushConstantRangeCount = 1;
  const PushConstantRange* pPushConstantRanges{};
};
struct DescriptorSetLayoutBinding {
  uint32_t binding, descriptorType, descriptorCount;
  Flags stageFlags;
  const Object* pImmutableSamplers;
};
struct DescriptorSetLayoutCreateInfo {
  FLASHMEM_VK_TYPE(32);
  Flags flags{};
  uint32_t bindingCount{};
  const DescriptorSetLayoutBinding* pBindings{};
};
struct DescriptorPoolSize {
  uint32_t type, descriptorCount;
};
struct DescriptorPoolCreateInfo {
  FLASHMEM_VK_TYPE(33);
  Flags flags{};
  uint32_t maxSets{}, poolSizeCount{};
  const DescriptorPoolSize* pPoolSizes{};
};
struct DescriptorSetAllocateInfo {
  FLASHMEM_VK_TYPE(34);
  Object descriptorPool{};
  uint32_t descriptorSetCount = 1;
  const Object* pSetLayouts{};
};
struct DescriptorImageInfo {
  Object sampler, imageView;
  uint32_t imageLayout;
};
struct DescriptorBufferInfo {
  Object buffer;
  uint64_t offset, range;
};
struct WriteDescriptorSet {
  FLASHMEM_VK_TYPE(35);
  Object dstSet{};
  uint32_t dstBinding{}, dstArrayElement{}, descriptorCount = 1, descriptorType{};
  const DescriptorImageInfo* pImageInfo{};
  const DescriptorBufferInfo* pBufferInfo{};
  const Object* pTexelBufferView{};
};

struct CommandPoolCreateInfo {
  FLASHMEM_VK_TYPE(39);
  Flags flags = kCommandPoolCreateResetCommandBuffer;
  uint32_t queueFamilyIndex{};
};
struct CommandBufferAllocateInfo {
  FLASHMEM_VK_TYPE(40);
  Object commandPool{};
  uint32_t level{}, commandBufferCount = 1;
};
struct CommandBufferBeginInfo {
  FLASHMEM_VK_TYPE(42);
  Flags flags{};
  const void* pInheritanceInfo{};
};
struct BufferCopy {
  uint64_t srcOffset, dstOffset, size;
};
struct BufferImageCopy {
  uint64_t bufferOffset{};
  uint32_t bufferRowLength{}, bufferImageHeight{};
  ImageSubresourceLayers imageSubresource;
  int32_t imageOffset[3]{};
  Extent3D imageExtent{};
};
struct MemoryBarrier {
  FLASHMEM_VK_TYPE(46);
  Flags srcAccessMask{}, dstAccessMask{};
};
struct ImageMemoryBarrier {
  FLASHMEM_VK_TYPE(45);
  Flags srcAccessMask{}, dstAccessMask{};
  uint32_t oldLayout{}, newLayout = kImageLayoutGeneral, srcQueueFamilyIndex = kQueueFamilyIgnored,
                        dstQueueFamilyIndex = kQueueFamilyIgnored;
  Object image{};
  ImageSubresourceRange subresourceRange;
};
struct FenceCreateInfo {
  FLASHMEM_VK_TYPE(8);
  Flags flags{};
};
struct SemaphoreCreateInfo {
  FLASHMEM_VK_TYPE(9);
  Flags flags{};
};
struct SemaphoreTypeCreateInfo {
  FLASHMEM_VK_TYPE(1000207002);
  uint32_t semaphoreType = kSemaphoreTypeTimeline;
  uint64_t initialValue{};
};
struct QueryPoolCreateInfo {
  FLASHMEM_VK_TYPE(11);
  Flags flags{};
  uint32_t queryType = kQueryTypeTimestamp, queryCount{};
  Flags pipelineStatistics{};
};
struct TimelineSemaphoreSubmitInfo {
  FLASHMEM_VK_TYPE(1000207003);
  uint32_t waitSemaphoreValueCount{};
  const uint64_t* pWaitSemaphoreValues{};
  uint32_t signalSemaphoreValueCount{};
  const uint64_t* pSignalSemaphoreValues{};
};
struct SubmitInfo {
  FLASHMEM_VK_TYPE(4);
  uint32_t waitSemaphoreCount{};
  const Object* pWaitSemaphores{};
  const Flags* pWaitDstStageMask{};
  uint32_t commandBufferCount = 1;
  const Dispatchable* pCommandBuffers{};
  uint32_t signalSemaphoreCount{};
  const Object* pSignalSemaphores{};
};

#undef FLASHMEM_VK_TYPE

}  // namespace flashmem::vk
