#include "timing.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <fstream>

#include "base/file.h"

namespace doctor {
namespace {

using flashmem::Descriptor;

constexpr double kMiB = 1 << 20;
constexpr uint64_t kRouteBudgetBytes = 20 << 20;
constexpr int kRuns = 3;
constexpr uint64_t kPromptTokens = 64, kNewTokens = 16;

void evict(const Descriptor& file) {
  fdatasync(file.get());
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
}

// It has no name once it is written, so that nothing is left behind, however the program ends.
Descriptor scratch_package(const Suite& suite, const Check& check, const std::string& folder) {
  std::string path = folder + "/flashmem-doctor-XXXXXX";
  Descriptor file(mkstemp(path.data()));
  std::ofstream stream;
  if (file) {
    stream.open(path, std::ios::binary);
    unlink(path.c_str());
    suite.write_package(check, stream);
  }
  if (file && stream.flush()) return file;
  throw Failure(format("cannot write %.0f MiB in %s: %s; name another folder with --folder",
                       check.size_bytes / kMiB, folder.c_str(), std::strerror(errno)));
}

std::string route_of(const flashmem_model_stats& stats) {
  constexpr std::array<const char*, 4> kReads{"not read", "read through the page cache",
                                              "read around the page cache",
                                              "read through the page cache and dropped"};
  constexpr std::array<const char*, 4> kUploads{"not uploaded", "copied by the device",
                                                "copied by the host", "not copied"};
  return format("%s, %s", kReads.at(stats.read_route), kUploads.at(stats.slot_route));
}

// The best run's bytes a second. Each run reads from flash, and has its answer checked.
double route_rate(flashmem_model* model, const Check& check, const Descriptor& file) {
  double best = 0;
  for (int run = 0; run <= kRuns; ++run) {
    evict(file);
    run_check(model, check);
    const auto stats = stats_of(model);
    if (run != 0) best = std::max(best, 1e3 * stats.bytes_read / stats.last_run_ms);
  }
  return best;
}

// Every input is zeros at its largest, or else ones, as a size that a value sets may have to be.
void run_on_made_up_inputs(flashmem_model* model) {
  const auto entry =
      got<flashmem_entry_info>(flashmem_package_get_entry, flashmem_model_package(model), 0);
  std::vector<std::string> data(entry.input_count);
  std::vector<flashmem_buffer> inputs, outputs(entry.output_count);
  for (size_t i = 0; i < data.size(); ++i) {
    data[i].resize(entry.inputs[i].size_bytes);
    inputs.push_back({data[i].data(), data[i].size()});
  }
  auto run = run_with(inputs, outputs);
  check(flashmem_model_reset_state(model));
  const flashmem_status status = flashmem_run(model, &run);
  if (status != FLASHMEM_INVALID_ARGUMENT) return check(status);
  for (size_t i = 0; i < data.size(); ++i) {
    const std::string dtype = entry.inputs[i].dtype;
    const size_t step = dtype == "int64" ? 8 : dtype == "int32" ? 4 : 0;
    for (size_t at = 0; step != 0 && at < data[i].size(); at += step) data[i][at] = 1;
  }
  check(flashmem_run(model, &run));
}

std::string time_graph(flashmem_model* model) {
  std::array<double, 1 + kRuns> times{};
  for (double& ms : times) {
    run_on_made_up_inputs(model);
    ms = stats_of(model).last_run_ms;
  }
  std::sort(times.begin() + 1, times.end());
  return format("first run %.1f ms, later ones %.1f ms, each reading %.1f MiB", times[0],
                times[1 + kRuns / 2], stats_of(model).bytes_read / kMiB);
}

// Empty unless it is a language model that needs no encoder's input.
std::string time_text(flashmem_model* model) {
  flashmem_text* opened = nullptr;
  const flashmem_status status = flashmem_text_open(model, &opened);
  if (status == FLASHMEM_INVALID_ARGUMENT) return "";
  check_text(status);
  const Owned<flashmem_text> text(opened, flashmem_text_release);
  const auto about = got<flashmem_text_info>(flashmem_text_get_info, text.get());
  if (about.has_encoder) return "";
  flashmem_conversation* created = nullptr;
  check_text(flashmem_conversation_create(text.get(), nullptr, &created));
  const Owned<flashmem_conversation> chat(created, flashmem_conversation_release);
  std::vector<int32_t> ids(std::min(kPromptTokens, about.max_length / 2));
  for (size_t i = 0; i < ids.size(); ++i)
    ids[i] = static_cast<int32_t>((i * 7919 + 1) % about.vocabulary);
  const auto tokens_a_second = [&](size_t count, size_t together) {
    const auto start = std::chrono::steady_clock::now();
    for (size_t at = 0; at < count; at += together) {
      check_text(flashmem_conversation_feed(chat.get(), &ids[at], together, nullptr));
    }
    return count / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  const double prefill = tokens_a_second(ids.size(), ids.size());
  const size_t count = std::min<size_t>(kNewTokens, ids.size());
  return format("%.1f tokens a second for a first prompt of %zu, then %.1f one at a time", prefill,
                ids.size(), tokens_a_second(count, 1));
}

}  // namespace

void time_routes(const flashmem_engine_options& given, const Suite& suite, const Check& check,
                 const std::string& folder, Report& report) {
  const Descriptor file = scratch_package(suite, check, folder);
  std::string best_name;
  double best_rate = 0;
  for (const auto upload : {FLASHMEM_UPLOAD_COPY, FLASHMEM_UPLOAD_MAPPED}) {
    for (const auto read : {FLASHMEM_READ_DIRECT, FLASHMEM_READ_BUFFERED}) {
      const std::string name = format("read mode %s, upload route %s",
                                      read == FLASHMEM_READ_DIRECT ? "direct" : "buffered",
                                      upload == FLASHMEM_UPLOAD_COPY ? "copy" : "mapped");
      report.add(name, [&]() -> Finding {
        auto options = given;
        options.budget_bytes = kRouteBudgetBytes;
        options.upload_route = upload;
        auto source = sized<flashmem_source>();
        source.descriptor = file.get();
        source.read_mode = read;
        try {
          const auto engine = open_engine(options);
          const auto model = load(engine.get(), source);
          const double rate = route_rate(model.get(), check, file);
          if (rate > best_rate) best_name = name;
          best_rate = std::max(best_rate, rate);
          return {Verdict::kOk,
                  format("%.0f MB/s; %s", rate / 1e6, route_of(stats_of(model.get())).c_str())};
        } catch (const Failure& failure) {
          if (upload == FLASHMEM_UPLOAD_COPY || failure.status != FLASHMEM_UNSUPPORTED) throw;
          return {Verdict::kSkipped, "the device does not offer it"};
        }
      });
    }
  }
  if (best_rate != 0) report.note("best route", best_name);
}

void time_package(const flashmem_engine_options& options, const std::string& path, Report& report) {
  report.add(path.substr(path.rfind('/') + 1), [&]() -> Finding {
    auto source = sized<flashmem_source>();
    source.path = path.c_str();
    const auto package = owned(flashmem_package_release, flashmem_package_open, &source);
    if (!(got<flashmem_package_info>(flashmem_package_get_info, package.get()).apis &
          options.api)) {
      return {Verdict::kSkipped, "it has no kernels for this API"};
    }
    evict(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)));
    const auto engine = open_engine(options);
    const auto model = load(engine.get(), source);
    std::string times = time_text(model.get());
    if (times.empty()) times = time_graph(model.get());
    const auto stats = stats_of(model.get());
    return {Verdict::kOk, format("load and compile %.0f ms; %s; peak %.1f MiB; %s", stats.load_ms,
                                 times.c_str(), stats.peak_bytes / kMiB, route_of(stats).c_str())};
  });
}

}  // namespace doctor
