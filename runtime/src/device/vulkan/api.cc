#include "device/vulkan/api.h"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "base/error.h"

namespace flashmem::vk {
namespace {

#ifdef __ANDROID__
constexpr const char* kLibrary = "libvulkan.so";
#else
constexpr const char* kLibrary = "libvulkan.so.1";
#endif
constexpr const char* kRemedy =
    "install your GPU's Vulkan driver, or a CPU one (on Debian, mesa-vulkan-drivers), or name a "
    "loader in FLASHMEM_VULKAN_LIBRARY";

// One after another, each with its NUL, in the order of Api's fields.
#define FLASHMEM_VK_NAME(result, name, ...) "vk" #name "\0"
constexpr const char* kNames = FLASHMEM_VK_FUNCTIONS(FLASHMEM_VK_NAME);
#undef FLASHMEM_VK_NAME

Api load_functions() {
  const char* chosen = std::getenv("FLASHMEM_VULKAN_LIBRARY");
  void* library = dlopen(chosen && *chosen ? chosen : kLibrary, RTLD_NOW | RTLD_LOCAL);
  const auto find = reinterpret_cast<void* (*)(Dispatchable, const char*)>(
      library ? dlsym(library, "vkGetInstanceProcAddr") : nullptr);
  if (!find) fail(FLASHMEM_NO_DEVICE, "Vulkan does not load: %s; %s", dlerror(), kRemedy);

  using CreateInstance = Result (*)(const InstanceCreateInfo*, const void*, Dispatchable*);
  const auto create = reinterpret_cast<CreateInstance>(find(nullptr, "vkCreateInstance"));
  const ApplicationInfo application;
  InstanceCreateInfo info;
  info.pApplicationInfo = &application;
  Api api{};
  if (const Result code = create ? create(&info, nullptr, &api.instance) : -1) {
    fail(FLASHMEM_NO_DEVICE, "no Vulkan 1.1 driver starts (error %d); %s", code, kRemedy);
  }
  auto* field = reinterpret_cast<char*>(&api);
  for (const char* name = kNames; *name; name += std::strlen(name) + 1, field += sizeof(void*)) {
    const void* function = find(api.instance, name);
    if (!function && !std::strstr(name, "EXT")) {
      fail(FLASHMEM_NO_DEVICE, "Vulkan lacks %s, of version 1.1; %s", name, kRemedy);
    }
    std::memcpy(field, static_cast<const void*>(&function), sizeof function);
  }
  return api;
}

}  // namespace

const Api& api() {
  static const Api loaded = load_functions();
  return loaded;
}

void check(Result code, const char* action) {
  if (code == 0) return;
  if (code == kErrorOutOfHostMemory || code == kErrorOutOfDeviceMemory ||
      code == kErrorTooManyObjects) {
    fail(FLASHMEM_OUT_OF_MEMORY,
         "the Vulkan driver ran out of memory to %s (error %d); set a lower budget", action, code);
  }
  fail(FLASHMEM_DEVICE_ERROR, "the Vulkan driver failed to %s (error %d); %s", action, code,
       code == kErrorDeviceLost ? "the device is lost, so make a new engine"
                                : "try again, with a new engine if it persists");
}

}  // namespace flashmem::vk
