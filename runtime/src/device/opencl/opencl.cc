#include "device/opencl/opencl.h"

#include <cstring>
#include <string>
#include <thread>

#include "device/opencl/queue.h"

namespace flashmem::cl {
namespace {

// The default language is the device's highest 1.x. Given -cl-std, PoCL 7.1 loses read_imagef.
constexpr const char* kBuildOptions = "-w";
constexpr std::array<Uint, 5> kChannelTypes{0, kFloat, kHalf, kUnorm8, kUint32};
constexpr const char* kHalfExtension = "cl_khr_fp16";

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
T device_value(Object device, Uint what) {
  return query<T, &Api::GetDeviceInfo>(device, what);
}

flashmem_device_info describe(Object platform, Object device, size_t index) {
  const auto text = [&](Uint what) { return query_text<&Api::GetDeviceInfo>(device, what); };
  flashmem_device_info info{};
  info.struct_size = sizeof info;
  text(kDeviceName).copy(info.name, sizeof info.name - 1);
  text(kDeviceVersion).copy(info.version, sizeof info.version - 1);
  text(kDriverVersion).copy(info.driver, sizeof info.driver - 1);
  query_text<&Api::GetPlatformInfo>(platform, kPlatformName)
      .copy(info.platform, sizeof info.platform - 1);
  info.api = FLASHMEM_API_OPENCL;
  info.index = static_cast<uint32_t>(index);
  const auto type = device_value<Bits>(device, kDeviceType);
  if (type & kCpu) info.type = FLASHMEM_DEVICE_CPU;
  if (type & kGpu) info.type = FLASHMEM_DEVICE_GPU;
  info.compute_units = device_value<Uint>(device, kComputeUnits);
  info.memory_bytes = device_value<uint64_t>(device, kGlobalMemory);
  info.max_allocation_bytes = device_value<uint64_t>(device, kMaxAllocation);
  info.local_bytes = device_value<uint64_t>(device, kLocalMemory);
  info.max_group_size = device_value<size_t>(device, kMaxGroupSize);
  if (device_value<Uint>(device, kImageSupport)) {
    info.max_image_width = device_value<size_t>(device, kMaxImageWidth);
    info.max_image_height = device_value<size_t>(device, kMaxImageHeight);
    info.max_view_texels = device_value<size_t>(device, kMaxViewTexels);
  }
  const std::string extensions = text(kExtensions);
  const auto offers = [&](const char* name) { return extensions.find(name) != std::string::npos; };
  info.has_fp16 = offers(kHalfExtension);
  // OpenCL 2 deprecates this query, so a refusal only means "no".
  Uint unified = 0;
  call<&Api::GetDeviceInfo>(device, kUnifiedMemory, sizeof unified, &unified, nullptr);
  info.shares_host_memory = unified != 0;
  if (info.max_image_width != 0 && offers("cl_khr_image2d_from_buffer")) {
    info.image_pitch_texels = device_value<Uint>(device, kImagePitch);
  }
  return info;
}

// A buffer that stays mapped.
class ClHostMemory final : public HostMemory {
 public:
  ClHostMemory(MemoryHandle buffer, uint64_t size_bytes, ClQueue& queue) : queue_(queue) {
    memory_.buffer = std::move(buffer);
    data_ = queue.map_for(kMapReadWrite, memory_, 0, size_bytes);
  }
  ~ClHostMemory() override { queue_.abandon(memory_, data_); }
  uint8_t* data() const override { return data_; }

 private:
  ClQueue& queue_;
  ClMemory memory_;
  uint8_t* data_;
};

// A direct read fails in what a phone's driver maps. The driver copies from any memory as fast.
class OrdinaryHostMemory final : public HostMemory {
 public:
  explicit OrdinaryHostMemory(uint64_t size_bytes) : pages_(map_pages(size_bytes)) {}
  uint8_t* data() const override { return pages_.get(); }

 private:
  const Pages pages_;
};

using ProgramHandle = Handle<&Api::ReleaseProgram>;

class ClBinary final : public Binary {
 public:
  ClBinary(ProgramHandle program, Object device, uint64_t group_size_limit)
      : program_(std::move(program)), device_(device), group_size_limit_(group_size_limit) {}

  std::unique_ptr<Function> function(const KernelCode& kernel) const override {
    return std::make_unique<ClFunction>(program_.get(), kernel.name, device_, group_size_limit_);
  }
  uint64_t size_bytes() const override {
    return query<size_t, &Api::GetProgramInfo>(program_.get(), kBinarySizes);
  }
  void copy_to(char* bytes, uint64_t /*size_bytes*/) const override {
    check(call<&Api::GetProgramInfo>(program_.get(), kBinaries, sizeof bytes, &bytes, nullptr),
          "hand over a binary");
  }

 private:
  ProgramHandle program_;
  Object device_;
  uint64_t group_size_limit_;
};

class ClDevice final : public Device {
 public:
  ClDevice(Object platform, Object id, const flashmem_device_info& info, bool low_priority)
      : platform_(platform),
        id_(id),
        info_(info),
        context_(make_context(low_priority && offers("cl_qcom_priority_hint"))),
        import_(offers("cl_arm_import_memory_host") ? extension<Import>("clImportMemoryARM")
                                                    : nullptr),
        shared_{context_.get(), id,
                low_priority && offers("cl_khr_priority_hints") &&
                    api().CreateCommandQueueWithProperties,
                is_phone(info)},
        compute_(shared_, compute_timeline_, transfer_timeline_),
        transfer_(shared_, transfer_timeline_, compute_timeline_) {}

  const flashmem_device_info& info() const override { return info_; }
  const char* half_arithmetic_name() const override { return kHalfExtension; }
  size_t launches_per_flush() const override { return 16; }
  Queue& compute() override { return compute_; }
  Queue& transfer() override { return transfer_; }

  std::unique_ptr<Memory> make(const Extent& extent, Use use) override {
    const auto [format, width_texels, size_bytes] = extent;
    auto memory = use == Use::kMapped ? make_mapped(size_bytes) : std::make_unique<ClMemory>();
    if (format == Format::kBuffer) {
      if (use != Use::kMapped) memory->buffer = buffer(size_bytes, access(use));
      return memory;
    }
    const ImageFormat channels{kRgba, kChannelTypes[static_cast<size_t>(format)]};
    memory->format = format;
    memory->width_texels = width_texels;
    ImageDescription description{};
    description.type = kImage2d;
    description.width = width_texels;
    description.height = extent.rows();
    if (use == Use::kMapped) {
      description.row_pitch = row_bytes(format, width_texels);
      description.buffer = memory->buffer.get();
    }
    memory->image.reset(create<&Api::CreateImage>("create an image", context_.get(), access(use),
                                                  &channels, &description, nullptr));
    return memory;
  }

  std::unique_ptr<Memory> view(const Memory& buffer, const Extent& row) override {
    const ImageFormat channels{kRgba, kChannelTypes[static_cast<size_t>(row.format)]};
    ImageDescription description{};
    description.type = kImage1dBuffer;
    description.width = row.width_texels;
    description.buffer = ClMemory::of(buffer).get();
    auto memory = std::make_unique<ClMemory>();
    memory->image.reset(create<&Api::CreateImage>("view a buffer", context_.get(), kReadOnly,
                                                  &channels, &description, nullptr));
    return memory;
  }

  std::unique_ptr<HostMemory> make_host_memory(uint64_t size_bytes) override {
    if (is_phone(info_)) return std::make_unique<OrdinaryHostMemory>(size_bytes);
    return std::make_unique<ClHostMemory>(host_buffer(size_bytes), size_bytes, transfer_);
  }

  uint64_t allocation_step_bytes() const override { return is_nvidia() ? 2 << 20 : 0; }

  // NVIDIA parses programs in parallel, but optimises one at a time, each at a fixed cost of 40 ms.
  size_t compiler_threads() const override {
    return std::clamp<size_t>(std::thread::hardware_concurrency(), 1, is_nvidia() ? 2 : 8);
  }
  bool compiles_singly() const override { return false; }
  const char* compiler_options() const override { return kBuildOptions; }

  std::unique_ptr<Binary> compile(const std::vector<std::string_view>& sources) override {
    std::vector<const char*> texts;
    std::vector<size_t> lengths;
    for (const std::string_view source : sources) {
      if (source.empty()) continue;  // OpenCL takes a length of 0 to mean "ends with a NUL".
      texts.insert(texts.end(), {source.data(), "\n"});
      lengths.insert(lengths.end(), {source.size(), 1});
    }
    return build(ProgramHandle(create<&Api::CreateProgramWithSource>(
        "take a source", context_.get(), texts.size(), texts.data(), lengths.data())));
  }

  std::unique_ptr<Binary> load_binary(std::string_view bytes) override {
    const char* data = bytes.data();
    const size_t size = bytes.size();
    return build(ProgramHandle(create<&Api::CreateProgramWithBinary>(
        "take a binary", context_.get(), 1, &id_, &size, &data, nullptr)));
  }

 private:
  using Context = Handle<&Api::ReleaseContext>;
  using Import = Object (*)(Object, Bits, const intptr_t*, void*, size_t, Int*);

  static Bits access(Use use) { return use == Use::kReadWrite ? kReadWrite : kReadOnly; }
  bool is_nvidia() const { return std::strstr(info_.platform, "NVIDIA") != nullptr; }

  bool offers(const char* name) const {
    return query_text<&Api::GetDeviceInfo>(id_, kExtensions).find(name) != std::string::npos;
  }
  // May be null.
  template <typename Pointer>
  Pointer extension(const char* name) const {
    const auto find = api().GetExtensionFunctionAddressForPlatform;
    return find ? reinterpret_cast<Pointer>(find(platform_, name)) : nullptr;
  }

  Context make_context(bool has_low_priority) const {
    const intptr_t low[] = {kContextPriority, kLowContextPriority, 0};
    if (std::strstr(info_.platform, "Oclgrind")) serialize_calls();
    return Context(create<&Api::CreateContext>(
        "create a context", has_low_priority ? &low[0] : nullptr, 1, &id_, nullptr, nullptr));
  }

  MemoryHandle buffer(uint64_t size_bytes, Bits flags) const {
    return MemoryHandle(
        create<&Api::CreateBuffer>("create a buffer", context_.get(), flags, size_bytes, nullptr));
  }

  // Ordinary memory where the driver will take it.
  std::unique_ptr<ClMemory> make_mapped(uint64_t size_bytes) const {
    if (import_) {
      auto memory = std::make_unique<ImportedMemory>(map_pages(size_bytes));
      Int code = 0;
      memory->buffer.reset(
          import_(context_.get(), kReadOnly, nullptr, memory->imported(), size_bytes, &code));
      if (memory->buffer) return memory;
    }
    auto memory = std::make_unique<ClMemory>();
    memory->is_on_cpu = info_.type == FLASHMEM_DEVICE_CPU;
    memory->buffer = buffer(size_bytes, kReadOnly | kAllocHostPointer);
    return memory;
  }

  // NVIDIA gives a standard host buffer a twin on the card, which would double the staging.
  MemoryHandle host_buffer(uint64_t size_bytes) const {
    using CreateBufferNv = Object (*)(Object, Bits, Bits, size_t, void*, Int*);
    constexpr Bits kPinnedOnHost = 3;
    if (is_nvidia()) {
      const auto make = extension<CreateBufferNv>("clCreateBufferNV");
      Int code = 0;
      MemoryHandle memory(
          make ? make(context_.get(), kReadWrite, kPinnedOnHost, size_bytes, nullptr, &code)
               : nullptr);
      if (memory) return memory;
    }
    return buffer(size_bytes, kReadWrite | kAllocHostPointer);
  }

  std::unique_ptr<Binary> build(ProgramHandle program) const {
    const Int code =
        call<&Api::BuildProgram>(program.get(), 1, &id_, kBuildOptions, nullptr, nullptr);
    if (code == kBuildFailure) {
      fail(FLASHMEM_UNSUPPORTED,
           "%s cannot compile the package's kernels; compile the model for this device. It "
           "says:\n%s",
           info_.name,
           query_text<&Api::GetProgramBuildInfo>(program.get(), id_, kBuildLog).c_str());
    }
    check(code, "build kernels");
    // NVIDIA answers 256 for kernels that run with more. A launch that is too large still fails.
    return std::make_unique<ClBinary>(std::move(program), id_,
                                      is_nvidia() ? info_.max_group_size : 0);
  }

  Object platform_;
  Object id_;
  const flashmem_device_info info_;
  const Context context_;
  const Import import_;  // May be null.
  ClQueue::Shared shared_;
  Timeline compute_timeline_;
  Timeline transfer_timeline_;
  ClQueue compute_;
  ClQueue transfer_;
};

}  // namespace

std::vector<DeviceListing> list_devices() {
  static std::mutex mutex;  // Drivers set themselves up on the first listing, some not safely.
  const std::lock_guard lock(mutex);
  std::vector<DeviceListing> devices;
  std::array<Object, 32> platforms{};
  // Having no platform, or no device, is reported as an error and leaves the array empty.
  call<&Api::GetPlatformIDs>(platforms.size(), platforms.data(), nullptr);
  for (Object platform : platforms) {
    std::array<Object, 32> ids{};
    if (platform) call<&Api::GetDeviceIDs>(platform, kAllDevices, ids.size(), ids.data(), nullptr);
    for (Object id : ids) {
      if (!id) continue;
      const flashmem_device_info info = describe(platform, id, devices.size());
      devices.push_back(
          {info, [=](bool low) { return std::make_unique<ClDevice>(platform, id, info, low); }});
    }
  }
  if (devices.empty()) {
    fail(FLASHMEM_NO_DEVICE,
         "OpenCL has no device; install your GPU's OpenCL driver, or a CPU one (on Debian, "
         "pocl-opencl-icd)");
  }
  return devices;
}

}  // namespace flashmem::cl
