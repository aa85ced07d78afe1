#include "device/vulkan/pipelines.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace flashmem::vk {
namespace {

constexpr uint32_t kMagic = 0x07230203, kHeaderWords = 5;
constexpr uint32_t kOpString = 7, kOpExtension = 10, kOpExecutionMode = 16, kOpCapability = 17,
                   kOpDecorate = 71;
constexpr uint32_t kBindingDecoration = 33, kKeepNansMode = 4461, kKeepNansCapability = 4466,
                   kViewCapability = 46;

// The name of what the device lacks for one of SPIR-V's capabilities, or null.
const char* lacking(const Offer& offer, uint32_t capability) {
  switch (capability) {
    case 1:
    case kViewCapability:
    case kKeepNansCapability:
      return nullptr;
    case 9:
      return offer.info.has_fp16 ? nullptr : "shaderFloat16";
    case 56:
      return offer.writes_any_image ? nullptr : "shaderStorageImageWriteWithoutFormat";
    case 61:
    case 63:
      return offer.has_subgroups ? nullptr : "subgroup arithmetic";
    case 6018:
    case 6019:
      return offer.has_dot_products ? nullptr : "shaderIntegerDotProduct";
    default:
      return "a capability that this release does not know";
  }
}

// A shader as one device takes it.
class Shader {
 public:
  Shader(const Offer& offer, const KernelCode& kernel)
      : offer_(offer), kernel_(kernel), words(kernel.code.size() / 4) {
    std::copy_n(kernel.code.data(), 4 * words.size(), reinterpret_cast<char*>(words.data()));
    require(words.size() > kHeaderWords && words[0] == kMagic);
    size_t kept = kHeaderWords;
    for (size_t at = kept, length = 0; at < words.size(); at += length) {
      length = words[at] >> 16;
      require(length != 0 && length <= words.size() - at);
      if (!visit(&words[at], length)) continue;
      std::memmove(&words[kept], &words[at], 4 * length);
      kept += length;
    }
    words.resize(kept);
    require(!signature.empty());
  }

 private:
  void require(bool holds) const {
    if (holds) return;
    fail(FLASHMEM_BAD_PACKAGE, "the shader of %s is damaged; compile the model again",
         kernel_.name);
  }

  // False for an instruction that is to be left out.
  bool visit(uint32_t* instruction, size_t length) {
    const auto operand = [&](size_t i) { return i < length ? instruction[i] : 0; };
    const auto text = [&](size_t i) {
      const auto* start = reinterpret_cast<const char*>(instruction + i);
      return std::string_view(start, strnlen(start, 4 * (length - std::min(length, i))));
    };
    switch (instruction[0] & 0xFFFF) {
      case kOpCapability:
        if (const char* name = lacking(offer_, operand(1))) {
          fail(FLASHMEM_UNSUPPORTED,
               "kernel %s needs %s, which %s lacks; compile the model without it", kernel_.name,
               name, offer_.info.name);
        }
        return offer_.keeps_nans || operand(1) != kKeepNansCapability;
      case kOpExtension:
        return offer_.keeps_nans || text(1) != "SPV_KHR_float_controls";
      case kOpExecutionMode:
        return offer_.keeps_nans || operand(2) != kKeepNansMode;
      case kOpString:
        read_signature(text(2));
        return true;
      case kOpDecorate:
        if (length != 4 || operand(2) != kBindingDecoration) return true;
        if (is_arena(operand(3))) instruction[3] = arena_binding_;
        require(operand(3) == signature.size() ||
                (operand(3) < signature.size() && signature[operand(3)] != kInteger));
        return true;
      default:
        return true;
    }
  }

  bool is_arena(size_t position) const {
    return position < kernel_.is_arena.size() && kernel_.is_arena[position];
  }

  // A phone may bind only four buffers, so all that are the arena take the first one's binding.
  void read_signature(std::string_view text) {
    require(text.size() <= kMostParameters && text.find_first_not_of("-crwtiv") == text.npos);
    signature = text;
    for (uint32_t i = 0; i < signature.size(); ++i) {
      if (!is_arena(i) || (signature[i] != kReadBuffer && signature[i] != kWrittenBuffer)) continue;
      arena_binding_ = std::min(arena_binding_, i);
      const char own = std::exchange(signature[i], kUnused);
      signature[arena_binding_] = std::max(signature[arena_binding_], own);
    }
  }

  const Offer& offer_;
  const KernelCode& kernel_;
  uint32_t arena_binding_ = kMostParameters;

 public:
  std::vector<uint32_t> words;
  std::string signature;
};
static_assert(kUnused < kReadBuffer && kReadBuffer < kWrittenBuffer);

class PipelineCache final : public Binary {
 public:
  PipelineCache(const Context& context, std::string_view bytes) : context_(context) {
    PipelineCacheCreateInfo info;
    info.initialDataSize = bytes.size();
    info.pInitialData = bytes.data();
    cache_ = context.make(context.vk.CreatePipelineCache, info, context.vk.DestroyPipelineCache,
                          "take a binary");
  }

  std::unique_ptr<Function> function(const KernelCode& kernel) const override {
    const Api& vk = context_.vk;
    const Shader shader(context_.offer, kernel);
    auto made = std::make_unique<Pipeline>();
    made->serial = context_.new_serial();
    made->signature = shader.signature;
    made->count = shader.signature.size();
    const auto integers = std::count(made->signature.begin(), made->signature.end(), kInteger);
    if (integers >= kPushedIntegers) made->signature += static_cast<char>(kReadBuffer);
    lay_out(*made, kernel.name);

    ShaderModuleCreateInfo code;
    code.codeSize = 4 * shader.words.size();
    code.pCode = shader.words.data();
    const Handle module =
        context_.make(vk.CreateShaderModule, code, vk.DestroyShaderModule, "take a shader");
    ComputePipelineCreateInfo info;
    info.stage.module = module.get();
    info.layout = made->layout.get();
    Object pipeline = 0;
    const Result result =
        vk.CreateComputePipelines(context_.device, cache_.get(), 1, &info, nullptr, &pipeline);
    if (result != 0 && (result > 0 || result < kErrorOutOfDeviceMemory) &&
        result != kErrorDeviceLost) {
      fail(FLASHMEM_UNSUPPORTED,
           "%s cannot compile kernel %s (error %d); compile the model for this device",
           context_.offer.info.name, kernel.name, result);
    }
    check(result, "build kernels");
    made->pipeline = {context_.device, pipeline, vk.DestroyPipeline};
    return made;
  }

  uint64_t size_bytes() const override { return read(0, nullptr); }
  void copy_to(char* bytes, uint64_t size_bytes) const override { read(size_bytes, bytes); }

 private:
  size_t read(size_t size_bytes, char* to) const {
    check(context_.vk.GetPipelineCacheData(context_.device, cache_.get(), &size_bytes, to),
          "hand over a binary");
    return size_bytes;
  }

  void lay_out(Pipeline& made, const char* name) const {
    const Api& vk = context_.vk;
    const PhysicalDeviceLimits& limits = context_.offer.limits;
    std::vector<DescriptorSetLayoutBinding> bindings(made.signature.size());
    DescriptorSetLayoutCreateInfo set;
    uint32_t buffers = 0, images = 0;
    for (uint32_t i = 0; i < made.signature.size(); ++i) {
      if (made.signature[i] == kUnused || made.signature[i] == kInteger) continue;
      const uint32_t type = descriptor_type(made.signature[i]);
      bindings[set.bindingCount++] = {i, type, 1, kShaderStageCompute, nullptr};
      buffers += type == kDescriptorTypeStorageBuffer ? 1 : 0;
      images += type == kDescriptorTypeSampledImage || made.signature[i] == kView ? 1 : 0;
    }
    if (buffers > limits.maxPerStageDescriptorStorageBuffers ||
        images > limits.maxPerStageDescriptorSampledImages) {
      fail(FLASHMEM_UNSUPPORTED,
           "kernel %s binds %u buffers and %u images, and %s allows %u and %u; compile the model "
           "again with the other storage",
           name, buffers, images, context_.offer.info.name,
           limits.maxPerStageDescriptorStorageBuffers, limits.maxPerStageDescriptorSampledImages);
    }
    set.pBindings = bindings.data();
    made.set_layout = context_.make(vk.CreateDescriptorSetLayout, set,
                                    vk.DestroyDescriptorSetLayout, "lay out a kernel");
    const PushConstantRange pushed{kShaderStageCompute, 0, 4 * kPushedIntegers};
    PipelineLayoutCreateInfo info;
    info.pSetLayouts = &made.set_layout.get();
    info.pPushConstantRanges = &pushed;
    made.layout =
        context_.make(vk.CreatePipelineLayout, info, vk.DestroyPipelineLayout, "lay out a kernel");
  }

  const Context& context_;
  Handle cache_;
};

}  // namespace

uint32_t descriptor_type(char parameter) {
  if (parameter == kReadImage) return kDescriptorTypeSampledImage;
  if (parameter == kView) return kDescriptorTypeUniformTexelBuffer;
  return parameter == kWrittenImage ? kDescriptorTypeStorageImage : kDescriptorTypeStorageBuffer;
}

std::unique_ptr<Binary> open_pipeline_cache(const Context& context, std::string_view bytes) {
  return std::make_unique<PipelineCache>(context, bytes);
}

}  // namespace flashmem::vk
