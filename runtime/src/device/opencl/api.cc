#include "device/opencl/api.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <optional>
#include <string>

#include "base/error.h"

namespace flashmem::cl {
namespace {

#ifdef __LP64__
#define FLASHMEM_LIB "lib64"
#else
#define FLASHMEM_LIB "lib"
#endif

// Phones and boards have no loader with a standard name, so the vendors' own come after it.
constexpr const char* kLibraries[] = {
    "libOpenCL.so.1",
    "libOpenCL.so",
    "libOpenCL-pixel.so",
    "libOpenCL-car.so",
    "/vendor/" FLASHMEM_LIB "/libOpenCL.so",
    "/system/vendor/" FLASHMEM_LIB "/libOpenCL.so",
    "/system/" FLASHMEM_LIB "/libOpenCL.so",
    "libGLES_mali.so",
    "libmali.so",
    "/vendor/" FLASHMEM_LIB "/egl/libGLES_mali.so",
    "/system/vendor/" FLASHMEM_LIB "/egl/libGLES_mali.so",
    "libPVROCL.so",
    "/vendor/" FLASHMEM_LIB "/libPVROCL.so",
};

// In an app, a global OpenCL symbol is another engine's stub, not a layer that someone asked for.
#ifdef __ANDROID__
constexpr bool kAllowLayers = false;
#else
constexpr bool kAllowLayers = true;
#endif

std::atomic<bool> serialized{false};
std::mutex call_mutex;

// Fills `api` from a library. Returns the name of a function that it lacks, or null.
const char* bind(void* library, bool allow_layers, Api& api) {
  // Pixel's library hands out its functions through a loader, once enabled.
  const auto enable = reinterpret_cast<void (*)()>(dlsym(library, "enableOpenCL"));
  const auto loader = reinterpret_cast<void* (*)(const char*)>(dlsym(library, "loadOpenCLPointer"));
  if (enable) enable();
  const char* missing = nullptr;
  const auto find = [&](const char* name) {
    void* function = loader ? loader(name) : nullptr;
    // A preloaded layer, such as Oclgrind's, stands in front of the system's library.
    if (!function && allow_layers) function = dlsym(RTLD_DEFAULT, name);
    if (!function) function = dlsym(library, name);
    if (!function && !missing) missing = name;
    return function;
  };
#define FLASHMEM_CL_FIND(result, name, parameters) \
  api.name = reinterpret_cast<decltype(api.name)>(find("cl" #name));
  FLASHMEM_CL_FUNCTIONS(FLASHMEM_CL_FIND)
  const char* const missing_and_needed = missing;
  FLASHMEM_CL_FIND(, GetExtensionFunctionAddressForPlatform, )
  FLASHMEM_CL_FIND(, CreateCommandQueueWithProperties, )
#undef FLASHMEM_CL_FIND
  return missing_and_needed;
}

Api load_chosen(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    fail(FLASHMEM_NO_DEVICE,
         "cannot open the OpenCL library that FLASHMEM_OPENCL_LIBRARY names: %s; correct or "
         "unset the variable",
         dlerror());
  }
  Api api{};
  if (const char* missing = bind(library, false, api)) {
    fail(FLASHMEM_NO_DEVICE, "the OpenCL library lacks %s; install an OpenCL 1.2 driver", missing);
  }
  return api;
}

Api load_api() {
  const char* chosen = std::getenv("FLASHMEM_OPENCL_LIBRARY");
  if (chosen && *chosen) return load_chosen(chosen);
  // An app may carry a loader that finds no driver, in front of the vendor's library that works.
  std::optional<Api> without_platforms;
  std::string reasons;
  for (const char* path : kLibraries) {
    void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    Api api{};
    const char* missing = library ? bind(library, kAllowLayers, api) : dlerror();
    // The first says why the usual name fails, and any that exists says more than one that does
    // not.
    if (missing &&
        (reasons.empty() || library ||
         (!std::strstr(missing, "not found") && !std::strstr(missing, "No such file")))) {
      reasons +=
          (reasons.empty() ? "" : "; ") + (library ? std::string(path) + " lacks " : "") + missing;
    }
    if (!library || missing) continue;
    Uint platforms = 0;
    if (api.GetPlatformIDs(0, nullptr, &platforms) == 0 && platforms != 0) return api;
    without_platforms = api;
  }
  if (without_platforms) return *without_platforms;
  fail(FLASHMEM_NO_DEVICE,
       "no OpenCL 1.2 library was found (%.1200s); install your GPU's OpenCL driver, or a CPU one "
       "(on Debian, pocl-opencl-icd), or name a library in FLASHMEM_OPENCL_LIBRARY. An Android app "
       "must list libOpenCL.so under uses-native-library",
       reasons.c_str());
}

}  // namespace

const Api& api() {
  static const Api loaded = load_api();
  return loaded;
}

void serialize_calls() { serialized = true; }

CallGuard::CallGuard() : locked_(serialized) {
  if (locked_) call_mutex.lock();
}

CallGuard::~CallGuard() {
  if (locked_) call_mutex.unlock();
}

}  // namespace flashmem::cl
