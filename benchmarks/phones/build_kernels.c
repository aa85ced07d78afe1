/* Builds each NAME.cl or NAME.spv that it is given, so that Mesa prints what it made of it.
 * MESA_ROOT is where Mesa was unpacked, and OPENCL_OPTIONS are a build's options. */
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#define VK_NO_PROTOTYPES
#include <CL/cl.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

enum { kMostBytes = 1 << 22, kMostBindings = 128, kHeaderWords = 5, kOpString = 7 };
static uint32_t code[kMostBytes / 4];

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "@failed %s\n", what);
  _Exit(1);
}

/* Mesa compiles on threads of the lowest priority, which starve on a busy machine. */
int setpriority(void) { return 0; }

/* Rusticl looks for its library of built-in functions at one absolute path. */
int open64(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
  va_end(rest);
  char moved[4096];
  snprintf(moved, sizeof moved, "%s%s",
           strncmp(path, "/usr/lib/clc/", 13) ? "" : getenv("MESA_ROOT"), path);
  return ((int (*)(const char*, int, ...))dlsym(RTLD_NEXT, "open64"))(moved, flags, mode);
}

static void* library(const char* name) {
  void* handle = dlopen(name, RTLD_NOW);
  require(handle != NULL, name);
  return handle;
}

#define CL(name) ((__typeof__(&cl##name))dlsym(library("libOpenCL.so.1"), "cl" #name))

static void build_source(size_t size) {
  static cl_device_id device;
  static cl_context context;
  if (!context) {
    cl_platform_id platform;
    require(!CL(GetPlatformIDs)(1, &platform, NULL), "no OpenCL platform");
    require(!CL(GetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL), "no OpenCL device");
    char name[256], version[256];
    CL(GetDeviceInfo)(device, CL_DEVICE_NAME, sizeof name, name, NULL);
    CL(GetDeviceInfo)(device, CL_DRIVER_VERSION, sizeof version, version, NULL);
    fprintf(stderr, "@device %s, Mesa %s\n", name, version);
    context = CL(CreateContext)(NULL, 1, &device, NULL, NULL, NULL);
  }
  const char* text = (const char*)code;
  cl_program program = CL(CreateProgramWithSource)(context, 1, &text, &size, NULL);
  if (CL(BuildProgram)(program, 1, &device, getenv("OPENCL_OPTIONS"), NULL, NULL)) {
    CL(GetProgramBuildInfo)(program, device, CL_PROGRAM_BUILD_LOG, sizeof code, code, NULL);
    require(0, text);
  }
  cl_kernel kernel;
  cl_ulong private_bytes = 0;
  require(!CL(CreateKernelsInProgram)(program, 1, &kernel, NULL), "no kernel");
  CL(GetKernelWorkGroupInfo)
  (kernel, device, CL_KERNEL_PRIVATE_MEM_SIZE, sizeof private_bytes, &private_bytes, NULL);
  fprintf(stderr, "@private %lu\n", (unsigned long)private_bytes);
}

static VkInstance instance;
static PFN_vkGetInstanceProcAddr find;
#define VK(name) ((PFN_vk##name)find(instance, "vk" #name))
#define MAKE(kind, info, ...) \
  &(Vk##info) { .sType = VK_STRUCTURE_TYPE_##kind, __VA_ARGS__ }

/* With every feature that it has, but for the bounds tests that the runtime does not ask for. */
static VkDevice open_vulkan(void) {
  find = (PFN_vkGetInstanceProcAddr)dlsym(library("libvulkan.so.1"), "vkGetInstanceProcAddr");
  const VkApplicationInfo* about =
      MAKE(APPLICATION_INFO, ApplicationInfo, .apiVersion = VK_API_VERSION_1_3);
  require(
      !VK(CreateInstance)(MAKE(INSTANCE_CREATE_INFO, InstanceCreateInfo, .pApplicationInfo = about),
                          NULL, &instance),
      "no Vulkan driver");
  uint32_t count = 1;
  VkPhysicalDevice gpu;
  require(VK(EnumeratePhysicalDevices)(instance, &count, &gpu) >= 0 && count, "no Vulkan device");
  VkPhysicalDeviceVulkan13Features later = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceVulkan12Features earlier = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                              &later};
  VkPhysicalDeviceFeatures2 features = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &earlier};
  VK(GetPhysicalDeviceFeatures2)(gpu, &features);
  features.features.robustBufferAccess = later.robustImageAccess = VK_FALSE;
  const VkDeviceQueueCreateInfo* queue = MAKE(DEVICE_QUEUE_CREATE_INFO, DeviceQueueCreateInfo,
                                              .queueCount = 1, .pQueuePriorities = (float[]){1});
  VkDevice device;
  require(!VK(CreateDevice)(gpu,
                            MAKE(DEVICE_CREATE_INFO, DeviceCreateInfo, .pNext = &features,
                                 .queueCreateInfoCount = 1, .pQueueCreateInfos = queue),
                            NULL, &device),
          "vkCreateDevice");
  return device;
}

/* A shader's one string has a letter for each parameter. A buffer of integers may follow those. */
static uint32_t read_bindings(VkDescriptorSetLayoutBinding* bindings) {
  const uint32_t* word = code + kHeaderWords;
  while ((*word & 0xFFFF) != kOpString) word += *word >> 16;
  const char* letters = (const char*)(word + 2);
  uint32_t count = 0;
  for (uint32_t at = 0; at <= strlen(letters); ++at) {
    if (letters[at] == 'c' || letters[at] == '-') continue;
    const VkDescriptorType type = letters[at] == 't'   ? VK_DESCRIPTOR_TYPE_SAMPLED_IMAGE
                                  : letters[at] == 'v' ? VK_DESCRIPTOR_TYPE_UNIFORM_TEXEL_BUFFER
                                                       : VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
    bindings[count++] = (VkDescriptorSetLayoutBinding){at, type, 1, VK_SHADER_STAGE_COMPUTE_BIT};
  }
  return count;
}

static void build_shader(size_t size) {
  static VkDevice device;
  if (!device) device = open_vulkan();
  VkDescriptorSetLayoutBinding bindings[kMostBindings];
  const uint32_t count = read_bindings(bindings);
  const VkPushConstantRange integers = {VK_SHADER_STAGE_COMPUTE_BIT, 0, 128};
  VkDescriptorSetLayout set;
  VkPipelineLayout layout;
  VkShaderModule module;
  VkPipeline pipeline;
  require(!VK(CreateDescriptorSetLayout)(
              device,
              MAKE(DESCRIPTOR_SET_LAYOUT_CREATE_INFO, DescriptorSetLayoutCreateInfo,
                   .bindingCount = count, .pBindings = bindings),
              NULL, &set),
          "vkCreateDescriptorSetLayout");
  require(
      !VK(CreatePipelineLayout)(
          device,
          MAKE(PIPELINE_LAYOUT_CREATE_INFO, PipelineLayoutCreateInfo, .setLayoutCount = 1,
               .pSetLayouts = &set, .pushConstantRangeCount = 1, .pPushConstantRanges = &integers),
          NULL, &layout),
      "vkCreatePipelineLayout");
  require(!VK(CreateShaderModule)(device,
                                  MAKE(SHADER_MODULE_CREATE_INFO, ShaderModuleCreateInfo,
                                       .codeSize = size, .pCode = code),
                                  NULL, &module),
          "vkCreateShaderModule");
  const VkPipelineShaderStageCreateInfo* stage =
      MAKE(PIPELINE_SHADER_STAGE_CREATE_INFO, PipelineShaderStageCreateInfo,
           .stage = VK_SHADER_STAGE_COMPUTE_BIT, .module = module, .pName = "main");
  require(!VK(CreateComputePipelines)(device, VK_NULL_HANDLE, 1,
                                      MAKE(COMPUTE_PIPELINE_CREATE_INFO, ComputePipelineCreateInfo,
                                           .stage = *stage, .layout = layout),
                                      NULL, &pipeline),
          "vkCreateComputePipelines");
}

int main(int count, char** paths) {
  setvbuf(stdout, NULL, _IONBF, 0);
  for (int at = 1; at < count; ++at) {
    FILE* file = fopen(paths[at], "rb");
    require(file != NULL, paths[at]);
    const size_t size = fread(code, 1, sizeof code, file);
    fclose(file);
    fprintf(stderr, "@kernel %s\n", paths[at]);
    (strstr(paths[at], ".spv") ? build_shader : build_source)(size);
    fprintf(stderr, "@built\n");
  }
  _Exit(0);
}
