// The part of OpenCL 1.2 that the runtime uses, declared here and found with dlopen.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flashmem::cl {

using Int = int32_t;
using Uint = uint32_t;
using Bits = uint64_t;
using Object =
    void*;  // A platform, device, context, queue, memory object, program, kernel or event.

struct ImageFormat {
  Uint channel_order;
  Uint channel_type;
};

struct ImageDescription {
  Uint type;
  size_t width, height, depth, array_size, row_pitch, slice_pitch;
  Uint mip_levels, samples;
  Object buffer;
};

constexpr Int kAllocationFailure = -4, kOutOfHostMemory = -6, kBuildFailure = -11;
constexpr Bits kCpu = 2, kGpu = 4, kAllDevices = 0xFFFFFFFF;
constexpr Bits kReadWrite = 1, kReadOnly = 4, kAllocHostPointer = 16;
constexpr Bits kMapReadWrite = 3, kMapOverwrite = 4, kProfilingQueue = 2;
constexpr Uint kPlatformName = 0x0902, kDeviceType = 0x1000, kComputeUnits = 0x1002;
constexpr Uint kMaxGroupSize = 0x1004, kMaxAllocation = 0x1010, kMaxImageWidth = 0x1011;
constexpr Uint kMaxImageHeight = 0x1012, kImageSupport = 0x1016, kGlobalMemory = 0x101F;
constexpr Uint kLocalMemory = 0x1023, kDeviceName = 0x102B, kDriverVersion = 0x102D;
constexpr Uint kExtensions = 0x1030, kRgba = 0x10B5, kUnorm8 = 0x10D2, kHalf = 0x10DD;
constexpr Uint kFloat = 0x10DE, kImage2d = 0x10F1, kBinarySizes = 0x1165, kBinaries = 0x1166;
constexpr Uint kBuildLog = 0x1183, kArgumentCount = 0x1191, kKernelGroupSize = 0x11B0;
constexpr Uint kUnifiedMemory = 0x1035, kImagePitch = 0x104A, kUint32 = 0x10DC;
constexpr Uint kDeviceVersion = 0x102F, kEventStatus = 0x11D3;
constexpr Uint kMaxViewTexels = 0x1040, kImage1dBuffer = 0x10F6;
// Of cl_qcom_priority_hint and cl_khr_priority_hints.
constexpr intptr_t kContextPriority = 0x40C9, kLowContextPriority = 0x40CC;
constexpr Bits kQueueProperties = 0x1093, kQueuePriority = 0x1096, kLowQueuePriority = 4;
constexpr Uint kQueuedTime = 0x1280, kStartTime = 0x1282, kEndTime = 0x1283;

// X(result, name, parameters). Every enqueue ends with its wait list and its own event.
#define FLASHMEM_CL_EVENTS Uint, const Object*, Object*
#define FLASHMEM_CL_FUNCTIONS(X)                                                                   \
  X(Int, GetPlatformIDs, (Uint, Object*, Uint*))                                                   \
  X(Int, GetPlatformInfo, (Object, Uint, size_t, void*, size_t*))                                  \
  X(Int, GetDeviceIDs, (Object, Bits, Uint, Object*, Uint*))                                       \
  X(Int, GetDeviceInfo, (Object, Uint, size_t, void*, size_t*))                                    \
  X(Object, CreateContext, (const intptr_t*, Uint, const Object*, void*, void*, Int*))             \
  X(Object, CreateCommandQueue, (Object, Object, Bits, Int*))                                      \
  X(Object, CreateBuffer, (Object, Bits, size_t, void*, Int*))                                     \
  X(Object, CreateImage, (Object, Bits, const ImageFormat*, const ImageDescription*, void*, Int*)) \
  X(Object, CreateProgramWithSource, (Object, Uint, const char**, const size_t*, Int*))            \
  X(Object, CreateProgramWithBinary,                                                               \
    (Object, Uint, const Object*, const size_t*, const char**, Int*, Int*))                        \
  X(Int, BuildProgram, (Object, Uint, const Object*, const char*, void*, void*))                   \
  X(Int, GetProgramInfo, (Object, Uint, size_t, void*, size_t*))                                   \
  X(Int, GetProgramBuildInfo, (Object, Object, Uint, size_t, void*, size_t*))                      \
  X(Object, CreateKernel, (Object, const char*, Int*))                                             \
  X(Int, GetKernelInfo, (Object, Uint, size_t, void*, size_t*))                                    \
  X(Int, GetKernelWorkGroupInfo, (Object, Object, Uint, size_t, void*, size_t*))                   \
  X(Int, SetKernelArg, (Object, Uint, size_t, const void*))                                        \
  X(Int, EnqueueNDRangeKernel,                                                                     \
    (Object, Object, Uint, const size_t*, const size_t*, const size_t*, FLASHMEM_CL_EVENTS))       \
  X(Int, EnqueueReadBuffer, (Object, Object, Uint, size_t, size_t, void*, FLASHMEM_CL_EVENTS))     \
  X(Int, EnqueueWriteBuffer,                                                                       \
    (Object, Object, Uint, size_t, size_t, const void*, FLASHMEM_CL_EVENTS))                       \
  X(Int, EnqueueFillBuffer,                                                                        \
    (Object, Object, const void*, size_t, size_t, size_t, FLASHMEM_CL_EVENTS))                     \
  X(Int, EnqueueWriteImage,                                                                        \
    (Object, Object, Uint, const size_t*, const size_t*, size_t, size_t, const void*,              \
     FLASHMEM_CL_EVENTS))                                                                          \
  X(void*, EnqueueMapBuffer,                                                                       \
    (Object, Object, Uint, Bits, size_t, size_t, FLASHMEM_CL_EVENTS, Int*))                        \
  X(Int, EnqueueUnmapMemObject, (Object, Object, void*, FLASHMEM_CL_EVENTS))                       \
  X(Int, WaitForEvents, (Uint, const Object*))                                                     \
  X(Int, GetEventInfo, (Object, Uint, size_t, void*, size_t*))                                     \
  X(Int, GetEventProfilingInfo, (Object, Uint, size_t, void*, size_t*))                            \
  X(Int, Flush, (Object))                                                                          \
  X(Int, Finish, (Object))                                                                         \
  X(Int, RetainEvent, (Object))                                                                    \
  X(Int, ReleaseEvent, (Object))                                                                   \
  X(Int, ReleaseKernel, (Object))                                                                  \
  X(Int, ReleaseProgram, (Object))                                                                 \
  X(Int, ReleaseMemObject, (Object))                                                               \
  X(Int, ReleaseCommandQueue, (Object))                                                            \
  X(Int, ReleaseContext, (Object))

struct Api {
#define FLASHMEM_CL_DECLARE(result, name, parameters) result(*name) parameters;
  FLASHMEM_CL_FUNCTIONS(FLASHMEM_CL_DECLARE)
#undef FLASHMEM_CL_DECLARE
  // These may be null.
  void* (*GetExtensionFunctionAddressForPlatform)(Object, const char*);
  Object (*CreateCommandQueueWithProperties)(Object, Object, const Bits*, Int*);
};

// Opens the library on first use, and keeps it for the life of the process.
const Api& api();

// From now on, lets one thread at a time into the library: for a driver that is not thread-safe.
void serialize_calls();

class CallGuard {
 public:
  CallGuard();
  CallGuard(const CallGuard&) = delete;
  CallGuard& operator=(const CallGuard&) = delete;
  ~CallGuard();

 private:
  bool locked_;
};

template <auto Function, typename... Arguments>
auto call(Arguments... arguments) {
  const CallGuard guard;
  return (api().*Function)(arguments...);
}

}  // namespace flashmem::cl
