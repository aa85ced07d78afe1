#include "device.h"

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <thread>

#include "error.h"

namespace flashmem {
namespace {

using cl::Api;
using cl::call;

void check(cl::Int code, const char* action) {
  if (code == 0) return;
  if (code == cl::kAllocationFailure || code == cl::kOutOfHostMemory) {
    fail(FLASHMEM_OUT_OF_MEMORY,
         "the OpenCL driver ran out of memory to %s (error %d); set a lower budget", action, code);
  }
  fail(FLASHMEM_DEVICE_ERROR,
       "the OpenCL driver failed to %s (error %d); try again, with a new engine if it persists",
       action, code);
}

// Calls a function that reports its status through a last parameter.
template <auto Create, typename... Arguments>
void* create(const char* action, Arguments... arguments) {
  cl::Int code = 0;
  void* object = call<Create>(arguments..., &code);
  check(code, action);
  return object;
}

template <auto Enqueue, typename... Arguments>
void enqueue(const char* action, Event* done, Arguments... arguments) {
  cl::Object event = nullptr;
  check(call<Enqueue>(arguments..., done ? &event : nullptr), action);
  if (done) done->reset(event);
}

template <typename T, auto Query, typename... Arguments>
T query(Arguments... arguments) {
  T value{};
  check(call<Query>(arguments..., sizeof value, &value, nullptr), "answer a query");
  return value;
}

template <auto Query, typename... Arguments>
std::string query_text(Arguments... arguments) {
  size_t size = 0;
  check(call<Query>(arguments..., 0, nullptr, &size), "answer a query");
  std::string text(size, '\0');
  check(call<Query>(arguments..., size, text.data(), nullptr), "answer a query");
  text.resize(std::strlen(text.c_str()));
  return text;
}

template <typename T>
T device_value(cl::Object device, cl::Uint what) {
  return query<T, &Api::GetDeviceInfo>(device, what);
}

flashmem_device_info describe(cl::Object platform, cl::Object device, size_t index) {
  const auto text = [&](cl::Uint what) { return query_text<&Api::GetDeviceInfo>(device, what); };
  flashmem_device_info info{};
  info.struct_size = sizeof info;
  text(cl::kDeviceName).copy(info.name, sizeof info.name - 1);
  text(cl::kDriverVersion).copy(info.driver, sizeof info.driver - 1);
  query_text<&Api::GetPlatformInfo>(platform, cl::kPlatformName)
      .copy(info.platform, sizeof info.platform - 1);
  info.index = static_cast<uint32_t>(index);
  const auto type = device_value<cl::Bits>(device, cl::kDeviceType);
  if (type & cl::kCpu) info.type = FLASHMEM_DEVICE_CPU;
  if (type & cl::kGpu) info.type = FLASHMEM_DEVICE_GPU;
  info.compute_units = device_value<cl::Uint>(device, cl::kComputeUnits);
  info.memory_bytes = device_value<uint64_t>(device, cl::kGlobalMemory);
  info.max_allocation_bytes = device_value<uint64_t>(device, cl::kMaxAllocation);
  info.local_bytes = device_value<uint64_t>(device, cl::kLocalMemory);
  info.max_group_size = device_value<size_t>(device, cl::kMaxGroupSize);
  if (device_value<cl::Uint>(device, cl::kImageSupport)) {
    info.max_image_width = device_value<size_t>(device, cl::kMaxImageWidth);
    info.max_image_height = device_value<size_t>(device, cl::kMaxImageHeight);
  }
  const std::string extensions = text(cl::kExtensions);
  const auto offers = [&](const char* name) { return extensions.find(name) != std::string::npos; };
  info.has_fp16 = offers("cl_khr_fp16");
  // OpenCL 2 deprecates this query, so a refusal only means "no".
  cl::Uint unified = 0;
  call<&Api::GetDeviceInfo>(device, cl::kUnifiedMemory, sizeof unified, &unified, nullptr);
  info.shares_host_memory = unified != 0;
  if (info.max_image_width != 0 && offers("cl_khr_image2d_from_buffer")) {
    info.image_pitch_texels = device_value<cl::Uint>(device, cl::kImagePitch);
  }
  return info;
}

DeviceListing choose_device(uint32_t type, uint32_t index) {
  const std::vector<DeviceListing> devices = list_devices();
  if (type > FLASHMEM_DEVICE_BY_INDEX) {
    fail(FLASHMEM_INVALID_ARGUMENT, "%u is not a flashmem_device_type", type);
  }
  if (type == FLASHMEM_DEVICE_BY_INDEX) {
    if (index < devices.size()) return devices[index];
    fail(FLASHMEM_NO_DEVICE, "there is no OpenCL device %u; choose from 0 to %zu", index,
         devices.size() - 1);
  }
  for (const DeviceListing& device : devices) {
    if (device.info.type == std::max<uint32_t>(type, FLASHMEM_DEVICE_GPU)) return device;
  }
  if (type == FLASHMEM_DEVICE_ANY) return devices.front();
  fail(FLASHMEM_NO_DEVICE, "there is no OpenCL %s; install its driver, or use device 0 (%s)",
       type == FLASHMEM_DEVICE_GPU ? "GPU" : "CPU device", devices.front().info.name);
}

}  // namespace

std::vector<DeviceListing> list_devices() {
  static std::mutex mutex;  // Drivers set themselves up on the first listing, some not safely.
  const std::lock_guard lock(mutex);
  std::vector<DeviceListing> devices;
  std::array<cl::Object, 32> platforms{};
  // Having no platform, or no device, is reported as an error and leaves the array empty.
  call<&Api::GetPlatformIDs>(platforms.size(), platforms.data(), nullptr);
  for (cl::Object platform : platforms) {
    std::array<cl::Object, 32> ids{};
    if (platform)
      call<&Api::GetDeviceIDs>(platform, cl::kAllDevices, ids.size(), ids.data(), nullptr);
    for (cl::Object id : ids) {
      if (id) devices.push_back({platform, id, describe(platform, id, devices.size())});
    }
  }
  if (devices.empty()) {
    fail(FLASHMEM_NO_DEVICE,
         "OpenCL has no device; install your GPU's OpenCL driver, or a CPU one (on Debian, "
         "pocl-opencl-icd)");
  }
  return devices;
}

Event Event::share() const {
  if (*this) check(call<&Api::RetainEvent>(get()), "retain an event");
  return Event(get());
}

void Event::wait() const {
  cl::Object event = get();
  if (event) check(call<&Api::WaitForEvents>(1, &event), "complete a command");
}

// A wait can fail for a reason of its own while the command runs on, hence the second try.
void Event::settle() const noexcept {
  cl::Object event = get();
  if (event && call<&Api::WaitForEvents>(1, &event) != 0) call<&Api::WaitForEvents>(1, &event);
}

Event::Times Event::times() const {
  const auto time = [&](cl::Uint what) {
    return query<int64_t, &Api::GetEventProfilingInfo>(get(), what);
  };
  const int64_t queued = time(cl::kQueuedTime);
  return {time(cl::kStartTime) - queued, time(cl::kEndTime) - queued};
}

Function::Function(const Binary& binary, const char* name)
    : Handle(create<&Api::CreateKernel>("find a kernel", binary.get(), name)) {}

uint32_t Function::argument_count() const {
  return query<cl::Uint, &Api::GetKernelInfo>(get(), cl::kArgumentCount);
}

void Function::set(uint32_t index, int32_t value) const {
  check(call<&Api::SetKernelArg>(get(), index, sizeof value, &value), "pass an integer");
}

void Function::set(uint32_t index, const Memory& memory) const {
  cl::Object object = memory.get();
  check(call<&Api::SetKernelArg>(get(), index, sizeof object, &object), "pass a buffer or image");
}

void Queue::launch(const Function& function, size_t groups, size_t group_size,
                   const std::vector<Event>& after, Event* done) const {
  static_assert(sizeof(Event) == sizeof(cl::Object), "a vector of events is a wait list");
  const size_t items = groups * group_size;
  enqueue<&Api::EnqueueNDRangeKernel>(
      "launch a kernel", done, get(), function.get(), 1, nullptr, &items, &group_size, after.size(),
      after.empty() ? nullptr : reinterpret_cast<const cl::Object*>(after.data()));
}

void Queue::upload(const Memory& to, const Shape& shape, uint64_t offset, uint64_t size_bytes,
                   const void* from, const Event& after, Event* done) const {
  cl::Object gate = after.get();
  const cl::Uint count = gate ? 1 : 0;
  const cl::Object* list = gate ? &gate : nullptr;
  if (shape.format == Format::kBuffer) {
    enqueue<&Api::EnqueueWriteBuffer>("upload a page", done, get(), to.get(), 0, offset, size_bytes,
                                      from, count, list);
    return;
  }
  const std::array<size_t, 3> origin{0, static_cast<size_t>(offset / shape.row_bytes()), 0};
  const std::array<size_t, 3> region{shape.width_texels,
                                     static_cast<size_t>(size_bytes / shape.row_bytes()), 1};
  enqueue<&Api::EnqueueWriteImage>("upload a page", done, get(), to.get(), 0, origin.data(),
                                   region.data(), 0, 0, from, count, list);
}

void Queue::write(const Memory& to, uint64_t offset, uint64_t size_bytes, const void* from,
                  Event* done) const {
  enqueue<&Api::EnqueueWriteBuffer>("write a buffer", done, get(), to.get(), 0, offset, size_bytes,
                                    from, 0, nullptr);
}

void Queue::read(const Memory& from, uint64_t offset, uint64_t size_bytes, void* to,
                 Event* done) const {
  enqueue<&Api::EnqueueReadBuffer>("read a buffer", done, get(), from.get(), 0, offset, size_bytes,
                                   to, 0, nullptr);
}

void Queue::zero(const Memory& memory, uint64_t size_bytes) const {
  const uint8_t pattern = 0;
  enqueue<&Api::EnqueueFillBuffer>("clear a buffer", nullptr, get(), memory.get(), &pattern, 1, 0,
                                   size_bytes, 0, nullptr);
}

void Queue::flush() const { check(call<&Api::Flush>(get()), "submit commands"); }

void Queue::finish() const { check(call<&Api::Finish>(get()), "complete its commands"); }

void Queue::settle() const noexcept {
  if (*this && call<&Api::Finish>(get()) != 0) call<&Api::Finish>(get());
}

MappedRange::MappedRange(const Queue& queue, const Memory& buffer, cl::Bits access, uint64_t offset,
                         uint64_t size_bytes)
    : queue_(queue),
      buffer_(buffer),
      data_(static_cast<uint8_t*>(
          create<&Api::EnqueueMapBuffer>("map a buffer", queue.get(), buffer.get(), 1, access,
                                         offset, size_bytes, 0, nullptr, nullptr))) {}

MappedRange::~MappedRange() {
  if (!data_) return;
  cl::Object event = nullptr;
  call<&Api::EnqueueUnmapMemObject>(queue_.get(), buffer_.get(), data_, 0, nullptr, &event);
  Event(event).settle();
}

void MappedRange::unmap(Event* done) {
  enqueue<&Api::EnqueueUnmapMemObject>("unmap a buffer", done, queue_.get(), buffer_.get(), data_,
                                       0, nullptr);
  data_ = nullptr;
}

PinnedMemory::PinnedMemory(const Device& device, const Queue& queue, uint64_t size_bytes)
    : memory_(device.make_host_buffer(size_bytes)),
      mapping_(queue, memory_, cl::kMapReadWrite, 0, size_bytes) {}

Device::Device(const flashmem_engine_options& options)
    : listing_(choose_device(options.device_type, options.device_index)),
      route_(options.upload_route) {
  if (route_ > FLASHMEM_UPLOAD_MAPPED) {
    fail(FLASHMEM_INVALID_ARGUMENT, "%" PRIu64 " is not a flashmem_upload_route", route_);
  }
  if (std::strstr(info().platform, "Oclgrind")) cl::serialize_calls();
  context_.reset(
      create<&Api::CreateContext>("create a context", nullptr, 1, &listing_.id, nullptr, nullptr));
  if (route_ == FLASHMEM_UPLOAD_AUTO && !(info().shares_host_memory && makes_views())) {
    route_ = FLASHMEM_UPLOAD_COPY;
  }
}

// A driver may list the extension and still refuse a format, so this tries one row of each.
bool Device::makes_views() const {
  if (info().image_pitch_texels == 0) return false;
  try {
    for (const Format format : {Format::kFloat32, Format::kFloat16, Format::kUnorm8}) {
      Shape shape{format, static_cast<uint32_t>(info().image_pitch_texels), 0};
      shape.size_bytes = shape.row_bytes();
      make_slot(shape);
    }
  } catch (const Error&) {
    return false;
  }
  return true;
}

bool Device::maps(const Shape& shape) const {
  const uint64_t pitch = info().image_pitch_texels;
  return route_ != FLASHMEM_UPLOAD_COPY &&
         (shape.format == Format::kBuffer || (pitch != 0 && shape.width_texels % pitch == 0));
}

Queue Device::make_queue(bool profiling) const {
  return Queue(create<&Api::CreateCommandQueue>("create a queue", context_.get(), listing_.id,
                                                profiling ? cl::kProfilingQueue : 0));
}

Memory Device::make_buffer(uint64_t size_bytes, cl::Bits flags) const {
  return Memory(
      create<&Api::CreateBuffer>("create a buffer", context_.get(), flags, size_bytes, nullptr));
}

// NVIDIA gives a standard host buffer a twin on the card, which would double the staging.
Memory Device::make_host_buffer(uint64_t size_bytes) const {
  using CreateBufferNv = cl::Object (*)(cl::Object, cl::Bits, cl::Bits, size_t, void*, cl::Int*);
  constexpr cl::Bits kPinnedOnHost = 3;
  const auto find = cl::api().GetExtensionFunctionAddressForPlatform;
  if (find && std::strstr(info().platform, "NVIDIA")) {
    const auto make = reinterpret_cast<CreateBufferNv>(find(listing_.platform, "clCreateBufferNV"));
    cl::Int code = 0;
    Memory memory(
        make ? make(context_.get(), cl::kReadWrite, kPinnedOnHost, size_bytes, nullptr, &code)
             : nullptr);
    if (memory) return memory;
  }
  return make_buffer(size_bytes, cl::kReadWrite | cl::kAllocHostPointer);
}

SlotMemory Device::make_slot(const Shape& shape) const {
  SlotMemory slot;
  if (maps(shape)) {
    slot.buffer = make_buffer(shape.size_bytes, cl::kReadOnly | cl::kAllocHostPointer);
  } else if (shape.format == Format::kBuffer) {
    slot.buffer = make_buffer(shape.size_bytes, cl::kReadOnly);
  }
  if (shape.format != Format::kBuffer) slot.image = make_image(shape, cl::kReadOnly, slot.buffer);
  return slot;
}

Memory Device::make_scratch_image(const Shape& shape) const {
  return make_image(shape, cl::kReadWrite, Memory());
}

Memory Device::make_image(const Shape& shape, cl::Bits flags, const Memory& over) const {
  constexpr std::array<cl::Uint, 4> kChannelTypes{0, cl::kFloat, cl::kHalf, cl::kUnorm8};
  const cl::ImageFormat format{cl::kRgba, kChannelTypes[static_cast<size_t>(shape.format)]};
  cl::ImageDescription description{};
  description.type = cl::kImage2d;
  description.width = shape.width_texels;
  description.height = shape.size_bytes / shape.row_bytes();
  description.row_pitch = over ? shape.row_bytes() : 0;
  description.buffer = over.get();
  return Memory(create<&Api::CreateImage>("create an image", context_.get(), flags, &format,
                                          &description, nullptr));
}

// NVIDIA parses programs in parallel, but optimises one at a time, each at a fixed cost of 40 ms.
size_t Device::compiler_threads() const {
  const size_t most = std::strstr(info().platform, "NVIDIA") ? 2 : 8;
  return std::clamp<size_t>(std::thread::hardware_concurrency(), 1, most);
}

Binary Device::compile(const std::vector<std::string_view>& sources) const {
  std::vector<const char*> texts;
  std::vector<size_t> lengths;
  for (const std::string_view source : sources) {
    if (source.empty()) continue;  // OpenCL takes a length of 0 to mean "ends with a NUL".
    texts.insert(texts.end(), {source.data(), "\n"});
    lengths.insert(lengths.end(), {source.size(), 1});
  }
  Binary binary(create<&Api::CreateProgramWithSource>("take a source", context_.get(), texts.size(),
                                                      texts.data(), lengths.data()));
  build(binary);
  return binary;
}

Binary Device::load_binary(std::string_view bytes) const {
  const char* data = bytes.data();
  const size_t size = bytes.size();
  Binary binary(create<&Api::CreateProgramWithBinary>("take a binary", context_.get(), 1,
                                                      &listing_.id, &size, &data, nullptr));
  build(binary);
  return binary;
}

void Device::build(const Binary& binary) const {
  const cl::Int code =
      call<&Api::BuildProgram>(binary.get(), 1, &listing_.id, kBuildOptions, nullptr, nullptr);
  if (code == cl::kBuildFailure) {
    fail(FLASHMEM_UNSUPPORTED,
         "%s cannot compile the package's kernels; compile the model for this device. It says:\n%s",
         info().name,
         query_text<&Api::GetProgramBuildInfo>(binary.get(), listing_.id, cl::kBuildLog).c_str());
  }
  check(code, "build kernels");
}

uint64_t Device::binary_size(const Binary& binary) {
  return query<size_t, &Api::GetProgramInfo>(binary.get(), cl::kBinarySizes);
}

void Device::copy_binary(const Binary& binary, char* to) {
  check(call<&Api::GetProgramInfo>(binary.get(), cl::kBinaries, sizeof to, &to, nullptr),
        "hand over a binary");
}

uint64_t Device::max_group_size(const Function& function) const {
  // NVIDIA answers 256 for kernels that run with more. A launch that is too large still fails.
  if (std::strstr(info().platform, "NVIDIA")) return info().max_group_size;
  return query<size_t, &Api::GetKernelWorkGroupInfo>(function.get(), listing_.id,
                                                     cl::kKernelGroupSize);
}

}  // namespace flashmem
