// A package's shaders as pipelines. docs/format.md says what a shader's signature holds.
#pragma once

#include <string>

#include "device/vulkan/context.h"

namespace flashmem::vk {

// Every device can push this many integers. The first is the number of the first work group.
constexpr uint32_t kPushedIntegers = 32;
constexpr uint32_t kMostParameters = 256;

// A letter of a signature.
enum Parameter : char {
  kUnused = '-',
  kInteger = 'c',
  kReadBuffer = 'r',
  kWrittenBuffer = 'w',
  kReadImage = 't',
  kWrittenImage = 'i',
  kView = 'v'
};
uint32_t descriptor_type(char parameter);

struct Pipeline final : Function {
  std::string_view parameters() const { return std::string_view(signature).substr(0, count); }
  uint32_t parameter_count() const override { return count; }
  uint64_t max_group_size() const override { return UINT64_MAX; }
  bool takes(uint32_t position, bool is_integer) const override {
    return (signature[position] == kInteger) == is_integer;
  }

  // A letter for each binding: the parameters, and then a buffer of the integers that are not
  // pushed.
  std::string signature;
  uint32_t count = 0;
  uint64_t serial = 0;
  Handle set_layout, layout, pipeline;
};

// Makes each pipeline when it is asked for, through a cache that starts with `bytes`.
std::unique_ptr<Binary> open_pipeline_cache(const Context& context, std::string_view bytes);

}  // namespace flashmem::vk
