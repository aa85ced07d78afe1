#include "options.h"

#include <strings.h>

#include <cmath>
#include <cstdlib>

namespace doctor {
namespace {

uint64_t size_of(const std::string& text) {
  constexpr std::pair<const char*, double> kUnits[] = {
      {"B", 1},    {"KiB", 1 << 10}, {"MiB", 1 << 20}, {"GiB", 1 << 30},
      {"KB", 1e3}, {"MB", 1e6},      {"GB", 1e9}};
  char* unit = nullptr;
  const double number = std::strtod(text.c_str(), &unit);
  while (*unit == ' ') ++unit;
  for (const auto& [name, unit_bytes] : kUnits) {
    const double size_bytes = number * unit_bytes;
    if (strcasecmp(unit, name) == 0 && size_bytes >= 1 && size_bytes < 1e18)
      return std::llround(size_bytes);
  }
  throw Failure("'" + text + "' is not a budget; give a size with its unit, such as 64MiB");
}

void choose_device(const std::string& text, flashmem_engine_options& engine) {
  if (text == "gpu" || text == "cpu") {
    engine.device_type = text == "gpu" ? FLASHMEM_DEVICE_GPU : FLASHMEM_DEVICE_CPU;
  } else if (!text.empty() && text.size() < 9 &&
             text.find_first_not_of("0123456789") == text.npos) {
    engine.device_type = FLASHMEM_DEVICE_BY_INDEX;
    engine.device_index = std::stoul(text);
  } else {
    throw Failure("unknown device '" + text + "'; choose gpu, cpu or a number");
  }
}

}  // namespace

const char kUsage[] =
    "usage: flashmem-doctor [PKG] [OPTION]...\n"
    "Checks each kind of kernel on each API, and times the routes from flash, and then PKG.\n"
    "  --budget SIZE            the hard peak of memory for PKG, such as 64MiB\n"
    "  --api auto|opencl|vulkan auto is both\n"
    "  --device gpu|cpu|N       by default the first GPU, else the first device\n"
    "  --only TEXT              just the checks with this in their names; 'routes' is one\n"
    "  --folder DIR             where reads are timed, on 64 MiB; by default here\n"
    "  --output FILE            write the report here too\n"
    "  --json                   print one JSON object and nothing else\n";

Options::Options(const std::vector<std::string>& arguments) {
  engine.cache_dir = "";  // The driver's compiler is among the things to check.
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string& word = *next++;
    const size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    const auto value = [&] {
      if (equals != word.npos) return word.substr(equals + 1);
      if (next == arguments.end()) throw Failure(name + " needs a value; see --help");
      return *next++;
    };
    if (word == "--json") {
      as_json = true;
    } else if (word == "--help" || word == "-h") {
      wants_help = true;
    } else if (name == "--budget") {
      budget_bytes = size_of(value());
    } else if (name == "--device") {
      choose_device(value(), engine);
    } else if (name == "--only") {
      only = value();
    } else if (name == "--folder") {
      folder = value();
    } else if (name == "--output" || name == "-o") {
      output = value();
    } else if (name == "--api") {
      const std::string api = value();
      if (api != "auto" && api != "opencl" && api != "vulkan") {
        throw Failure("unknown api '" + api + "'; choose auto, opencl or vulkan");
      }
      if (api != "auto") apis = {api == "opencl" ? FLASHMEM_API_OPENCL : FLASHMEM_API_VULKAN};
    } else if (word[0] != '-' && package.empty()) {
      package = word;
    } else {
      throw Failure("unknown argument '" + word + "'; see --help");
    }
  }
  if (budget_bytes != 0 && package.empty())
    throw Failure("--budget is for a package; name one too");
}

}  // namespace doctor
