// The doctor's command line.
#pragma once

#include <string>
#include <vector>

#include "handles.h"

namespace doctor {

extern const char kUsage[];

struct Options {
  // Fails with the cause and the remedy.
  explicit Options(const std::vector<std::string>& arguments);

  std::vector<flashmem_api> apis{FLASHMEM_API_OPENCL, FLASHMEM_API_VULKAN};
  flashmem_engine_options engine = sized<flashmem_engine_options>();
  std::string package, only, output, folder = ".";
  uint64_t budget_bytes = 0;
  bool as_json = false, wants_help = false;
};

}  // namespace doctor
