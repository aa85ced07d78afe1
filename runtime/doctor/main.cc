// flashmem-doctor: checks a device's drivers and flash, with no Python, TVM or app.
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>

#ifdef __ANDROID__
#include <sys/system_properties.h>
#endif

#include "options.h"
#include "timing.h"

namespace doctor {
namespace {

constexpr const char* kRoutes = "routes";

void describe_system(const Suite& suite, Report& report) {
  utsname system{};
  uname(&system);
  report.section("FlashMem doctor " + suite.about());
  report.note("system", format("%s %s on %s, %ld cores, %ld KiB pages, %.1f GiB", system.sysname,
                               system.release, system.machine, sysconf(_SC_NPROCESSORS_ONLN),
                               sysconf(_SC_PAGESIZE) >> 10,
                               1.0 * sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / (1 << 30)));
#ifdef __ANDROID__
  for (const char* name : {"ro.product.model", "ro.soc.model", "ro.build.version.release"}) {
    char value[PROP_VALUE_MAX] = "";
    __system_property_get(name, value);
    report.note(name, value);
  }
#endif
}

void describe_device(const flashmem_device_info& device, Report& report) {
  report.note("device", device.name);
  report.note("driver", format("%s; %s; %s", device.platform, device.driver, device.version));
  report.note("limits",
              format("groups of %" PRIu64 ", %" PRIu64 " KiB of local memory, images of %" PRIu64
                     " x %" PRIu64 ", allocations of %" PRIu64 " MiB",
                     device.max_group_size, device.local_bytes >> 10, device.max_image_width,
                     device.max_image_height, device.max_allocation_bytes >> 20));
}

Finding check_kernels(flashmem_engine* engine, const Suite& suite, const Check& check) {
  std::ostringstream stream;
  suite.write_package(check, stream);
  const std::string package = stream.str();
  auto source = sized<flashmem_source>();
  source.path = check.name.c_str();
  source.memory = package.data();
  source.length = package.size();
  try {
    run_check(load(engine, source).get(), check);
    return {Verdict::kOk, ""};
  } catch (const Failure& failure) {
    const bool is_lacking =
        failure.status == FLASHMEM_UNSUPPORTED && std::strstr(failure.what(), " lacks");
    if (check.needs != "-" && is_lacking)
      return {Verdict::kSkipped, "the device has no " + check.needs + " arithmetic"};
    throw Failure("kernel " + check.kernels + ": " + failure.what());
  }
}

// False if the API has no device.
bool examine(flashmem_api api, const Options& options, const Suite& suite, Report& report) {
  auto own = options.engine;
  own.api = api;
  Owned<flashmem_engine> engine(nullptr, flashmem_engine_release);
  report.section(api == FLASHMEM_API_OPENCL ? "OpenCL" : "Vulkan");
  report.add("opening", [&]() -> Finding {
    try {
      engine = open_engine(own);
      return {Verdict::kOk, ""};
    } catch (const Failure& failure) {
      if (failure.status != FLASHMEM_NO_DEVICE) throw;
      return {Verdict::kSkipped, failure.what()};
    }
  });
  if (!engine) return false;
  describe_device(got<flashmem_device_info>(flashmem_engine_get_device, engine.get()), report);
  for (const Check& check : suite.checks()) {
    if (check.name == kRoutes || check.name.find(options.only) == std::string::npos) continue;
    report.add(check.name, [&] {
      // A failure may have lost the device, which the next check must not be blamed for.
      auto used = engine ? std::move(engine) : open_engine(own);
      Finding found = check_kernels(used.get(), suite, check);
      engine = std::move(used);
      return found;
    });
  }
  engine.reset();
  for (const Check& check : suite.checks()) {
    if (check.name != kRoutes || check.name.find(options.only) == std::string::npos) continue;
    try {
      time_routes(own, suite, check, options.folder, report);
    } catch (const Failure& failure) {
      report.add(kRoutes, [&] { return Finding{Verdict::kFailed, failure.what()}; });
    }
  }
  own.budget_bytes = options.budget_bytes;
  if (!options.package.empty()) time_package(own, options.package, report);
  return true;
}

// Mistakes are refused before the minute that the checks take.
void check_options(const Options& options, const Suite& suite) {
  std::string names;
  for (const Check& check : suite.checks()) names += " " + check.name;
  if (options.only.find(' ') != std::string::npos ||
      names.find(options.only) == std::string::npos) {
    throw Failure("no check has '" + options.only + "' in its name; choose among" + names);
  }
  if (options.package.empty()) return;
  auto source = sized<flashmem_source>();
  source.path = options.package.c_str();
  owned(flashmem_package_release, flashmem_package_open, &source);
  struct stat package {
  }, output{};
  if (stat(source.path, &package) == 0 && stat(options.output.c_str(), &output) == 0 &&
      package.st_dev == output.st_dev && package.st_ino == output.st_ino) {
    throw Failure("the output " + options.output + " is also the package; choose another name");
  }
}

int run(const Options& options) {
  if (options.wants_help) return std::fputs(kUsage, stdout) < 0;
  const Suite suite("/proc/self/exe");
  check_options(options, suite);
  Report report(options.as_json);
  describe_system(suite, report);
  bool has_device = false;
  for (const flashmem_api api : options.apis) has_device |= examine(api, options, suite, report);
  if (!has_device)
    report.add("any device", [] { return Finding{Verdict::kFailed, "none was found"}; });
  const bool is_well = report.finish();
  if (!options.output.empty() && !(std::ofstream(options.output) << report.text()).flush()) {
    throw Failure("cannot write " + options.output + ": " + std::strerror(errno) +
                  "; choose another name");
  }
  return is_well ? 0 : 1;
}

}  // namespace
}  // namespace doctor

int main(int count, char** arguments) {
  try {
    return doctor::run(doctor::Options({arguments + 1, arguments + count}));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
  }
}
