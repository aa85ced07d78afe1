// Counts and fails the runtime's heap allocations, reads and driver's calls from outside it.
//
// The runtime and the C++ library are linked in statically with --wrap, so the wrappers below see
// every allocation of theirs and none of the driver's. Usage: audit COMMAND BUDGET PACKAGE...
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cinttypes>
#include <cstring>
#include <string_view>
#include <utility>

#include "flashmem_text.h"
#include "sample.h"
#include "spy.h"

namespace {

// Fails the call that brings `count` to `fail_at`.
struct Fault {
  std::atomic<int64_t> count{0};
  std::atomic<int64_t> fail_at{0};
  bool strikes() { return ++count == fail_at; }
};

constexpr int kLatestUs = 800;

SpyState* spy;
Fault allocations, reads;
std::atomic<int64_t> heap_bytes, joint_peak_bytes, threads_started, direct_reads;
std::atomic<bool> awkward_reads, refuse_direct, late_reads, ignore_direct;
bool (*is_mapping)(const void*);  // If set, a direct read into a mapping fails, as on Mali.
std::atomic<int64_t> faulted_reads;
std::array<std::atomic<void*>, 256> counted_pages;

void note_peak() {
  const int64_t now = heap_bytes + (spy ? spy->device_bytes.load() : 0);
  int64_t peak = joint_peak_bytes;
  while (now > peak && !joint_peak_bytes.compare_exchange_weak(peak, now)) continue;
}

int64_t block_bytes(void* block) {
  return block ? static_cast<int64_t>(malloc_usable_size(block) + sizeof(size_t)) : 0;
}

int64_t count_entries(const char* folder) {
  DIR* listing = opendir(folder);
  int64_t count = 0;
  while (readdir(listing)) ++count;
  closedir(listing);
  return count;
}

struct Footprint {
  int64_t heap = heap_bytes, objects = spy->objects, device = spy->device_bytes;
  int64_t descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");

  void require_unchanged() const {
    // A thread that has been joined stays listed for a moment.
    for (int tries = 0; tries < 1000 && Footprint().threads > threads; ++tries) usleep(1000);
    const Footprint now;
    require(now.heap == heap, "no heap leaks");
    require(now.objects == objects && now.device == device, "no driver's object leaks");
    require(now.descriptors == descriptors, "no descriptor leaks");
    require(now.threads <= threads, "no thread leaks");
  }
};

// One engine's whole life. Returns how many steps failed. With `recovers`, nothing may fail twice.
int live(Sample& sample, uint64_t budget_bytes, bool recovers, uint32_t mode = FLASHMEM_READ_AUTO) {
  flashmem_engine* engine = nullptr;
  flashmem_model* model = nullptr;
  flashmem_request* request = nullptr;
  flashmem_state* state = nullptr;
  int failures = 0;
  const auto step = [&](auto action) {
    if (action() == FLASHMEM_OK) return true;
    ++failures;
    require(*flashmem_last_error() != 0, "a failure has a message");
    require(!recovers || action() == FLASHMEM_OK, "the same engine works after a failure");
    return recovers;
  };
  if (step([&] { return create_engine(budget_bytes, &engine); }) &&
      step([&] { return sample.load(engine, &model, mode); })) {
    step([&] { return sample.run(model); });
    step([&] { return flashmem_engine_set_budget(engine, 2 * budget_bytes); });
    step([&] { return flashmem_model_prefetch(model); });
    step([&] { return sample.submit_and_wait(model, &request); });
    flashmem_package_info info{};
    info.struct_size = sizeof info;
    flashmem_package_get_info(flashmem_model_package(model), &info);
    if (info.state_bytes != 0 && step([&] { return flashmem_state_create(model, &state); })) {
      std::array<char, 3> bytes{};
      step([&] { return flashmem_model_read_attachment(model, 2, bytes.data(), bytes.size()); });
      step([&] { return flashmem_state_write(state, 1, 0, bytes.data(), bytes.size()); });
      step([&] { return sample.run(model, 0, state); });
      step([&] { return flashmem_state_read(state, 1, 0, bytes.data(), bytes.size()); });
    }
  }
  flashmem_state_release(state);
  flashmem_request_release(request);
  flashmem_model_release(model);
  flashmem_engine_release(engine);
  return failures;
}

// Fails the first call of one kind, then the second, and so on until a life has no more of them.
void sweep(Sample& sample, uint64_t budget_bytes, std::atomic<int64_t>& count,
           std::atomic<int64_t>& fail_at, bool recovers) {
  const Footprint before;
  int64_t faults = 0;
  int64_t errors = 0;
  do {
    count = 0;
    fail_at = ++faults;
    errors += live(sample, budget_bytes, recovers) != 0;
    fail_at = 0;
    before.require_unchanged();
  } while (count >= faults);
  require(live(sample, budget_bytes, false) == 0, "the next engine works");
  std::printf("{\"faults\": %" PRId64 ", \"errors\": %" PRId64 "}\n", faults - 1, errors);
}

// Runs the models in a scrambled order, then the last of them many times.
void measure(std::vector<Sample>& samples, uint64_t budget_bytes) {
  std::vector<flashmem_model*> models(samples.size());
  const int64_t base_bytes = joint_peak_bytes = heap_bytes + spy->device_bytes;
  spy->peak_bytes = 0;
  flashmem_engine* engine = nullptr;
  flashmem_request* request = nullptr;
  require(create_engine(budget_bytes, &engine) == FLASHMEM_OK, "create an engine");
  for (size_t i = 0; i < samples.size(); ++i) {
    require(samples[i].load(engine, &models[i]) == FLASHMEM_OK, "load");
  }
  for (size_t round = 0; samples.size() > 1 && round < 40; ++round) {
    const size_t i = round * round / 3 % samples.size();
    require(samples[i].run(models[i]) == FLASHMEM_OK, "run in turn");
  }
  for (size_t i = 0; i < std::min<size_t>(samples.back().cases(), 2); ++i) {  // Both branches.
    require(samples.back().submit_and_wait(models.back(), &request) == FLASHMEM_OK, "first run");
  }
  const int64_t heap_before = allocations.count, device_before = spy->allocations;
  const int64_t threads_before = threads_started;
  for (int i = 0; i < 10; ++i) {
    require(samples.back().run(models.back()) == FLASHMEM_OK, "steady run");
    require(samples.back().submit_and_wait(models.back(), &request) == FLASHMEM_OK,
            "steady submit");
  }
  std::printf("{\"reported_bytes\": %" PRIu64 ", \"counted_bytes\": %" PRId64
              ", \"first_allocations\": %" PRId64 ", \"steady_allocations\": [%" PRId64 ", %" PRId64
              ", %" PRId64 "]}\n",
              engine_stats(engine).peak_bytes, joint_peak_bytes - base_bytes, heap_before,
              allocations.count - heap_before, spy->allocations - device_before,
              threads_started - threads_before);
}

// Makes states until the budget is full, and runs on them in turn.
void measure_states(Sample& sample, uint64_t budget_bytes) {
  const int64_t base_bytes = joint_peak_bytes = heap_bytes + spy->device_bytes;
  flashmem_engine* engine = nullptr;
  flashmem_model* model = nullptr;
  require(create_engine(budget_bytes, &engine) == FLASHMEM_OK, "create an engine");
  require(sample.load(engine, &model) == FLASHMEM_OK, "load");
  std::array<flashmem_state*, 64> states{};
  size_t count = 0;
  for (; flashmem_state_create(model, &states.at(count)) == FLASHMEM_OK; ++count) {
    require(sample.run(model, 0, states[count]) == FLASHMEM_OK, "run on a new state");
  }
  const int64_t heap_before = allocations.count, device_before = spy->allocations;
  for (size_t i = 0; i < 20; ++i) {
    require(sample.run(model, 0, states[i % count]) == FLASHMEM_OK, "steady run");
  }
  std::printf("{\"states\": %zu, \"reported_bytes\": %" PRIu64 ", \"counted_bytes\": %" PRId64
              ", \"steady_allocations\": [%" PRId64 ", %" PRId64 "]}\n",
              count, engine_stats(engine).peak_bytes, joint_peak_bytes - base_bytes,
              allocations.count - heap_before, spy->allocations - device_before);
}

void endure(Sample& sample, uint64_t budget_bytes) {
  flashmem_engine* engine = nullptr;
  flashmem_model* model = nullptr;
  require(create_engine(budget_bytes, &engine) == FLASHMEM_OK, "create an engine");
  const auto cycle = [&](int runs) {
    require(sample.load(engine, &model) == FLASHMEM_OK, "load");
    require(sample.run(model) == FLASHMEM_OK, "run");
    const Footprint first_run;
    for (int i = 1; i < runs; ++i) require(sample.run(model) == FLASHMEM_OK, "run");
    require(heap_bytes == first_run.heap && spy->device_bytes == first_run.device, "runs are flat");
    flashmem_model_release(model);
  };
  cycle(1);
  const Footprint before;
  cycle(10'000);
  for (int i = 0; i < 1000; ++i) cycle(1);
  before.require_unchanged();
  std::printf("{\"runs\": %" PRIu64 "}\n", engine_stats(engine).runs);
}

// A thousand runs in which reads, uploads and launches are late at random, and slots are poisoned.
void jitter(Sample& sample, uint64_t budget_bytes) {
  flashmem_engine* engine = nullptr;
  flashmem_model* model = nullptr;
  require(create_engine(budget_bytes, &engine) == FLASHMEM_OK, "create an engine");
  require(sample.load(engine, &model) == FLASHMEM_OK, "load");
  late_reads = true;
  spy->poison = 1;
  spy->upload_delay_us = spy->launch_delay_us = kLatestUs;
  for (int i = 0; i < 1000; ++i) require(sample.run(model) == FLASHMEM_OK, "run");
  const flashmem_engine_stats stats = engine_stats(engine);
  std::printf("{\"runs\": %" PRIu64 ", \"bytes_read\": %" PRIu64 ", \"bytes_mapped\": %" PRIu64
              "}\n",
              stats.runs, stats.bytes_read, stats.bytes_mapped);
}

void read_awkwardly(Sample& sample, uint64_t budget_bytes) {
  const auto count_reads = [&] {
    reads.count = direct_reads = 0;
    require(live(sample, budget_bytes, false, FLASHMEM_READ_DIRECT) == 0, "reads are retried");
    return reads.count.load();
  };
  const int64_t plain = count_reads();
  awkward_reads = true;
  const int64_t awkward = count_reads();
  awkward_reads = false;
  refuse_direct = true;
  count_reads();
  std::printf("{\"plain\": %" PRId64 ", \"awkward\": %" PRId64 ", \"refused\": %" PRId64 "}\n",
              plain, awkward, direct_reads.load());
}

// Says which routes a run's pages take.
void stream(Sample& sample, uint64_t budget_bytes) {
  flashmem_engine* engine = nullptr;
  flashmem_model* model = nullptr;
  flashmem_model_stats stats{};
  stats.struct_size = sizeof stats;
  require(create_engine(budget_bytes, &engine) == FLASHMEM_OK, "create an engine");
  require(sample.load(engine, &model, FLASHMEM_READ_DIRECT) == FLASHMEM_OK, "load");
  require(
      sample.run(model) == FLASHMEM_OK && flashmem_model_get_stats(model, &stats) == FLASHMEM_OK,
      "run");
  std::printf("{\"read_route\": %u, \"slot_route\": %u, \"faulted_reads\": %" PRId64 "}\n",
              stats.read_route, stats.slot_route, faulted_reads.load());
}

// The C API's live shapes, on write_paths' package, whose second case has one id and two rows.
void use_shapes(Sample& sample, uint64_t budget_bytes) {
  using Shape = std::array<uint64_t, 2>;
  flashmem_engine* engine = nullptr;
  flashmem_model* model = nullptr;
  require(create_engine(budget_bytes, &engine) == FLASHMEM_OK, "create an engine");
  require(sample.load(engine, &model) == FLASHMEM_OK, "load");
  const flashmem_package* package = flashmem_model_package(model);
  const auto refuses = [](flashmem_status status, const char* words) {
    require(status == FLASHMEM_INVALID_ARGUMENT && std::strstr(flashmem_last_error(), words),
            words);
  };

  flashmem_entry_info entry{};
  entry.struct_size = sizeof entry;
  require(flashmem_package_get_entry(package, 0, &entry) == FLASHMEM_OK, "describe");
  require(entry.min_inputs[1].shape[1] == 1 && entry.inputs[1].shape[1] == 24 &&
              entry.min_outputs[0].size_bytes == 256 && entry.outputs[0].size_bytes == 48 * 256,
          "an entry has its ranges");
  Shape ids{};
  std::array<flashmem_tensor_info, 2> wanted{entry.inputs[0], entry.inputs[1]};
  wanted[1].shape = ids.data();
  for (const uint64_t tokens : {0, 1, 7, 24, 25}) {
    size_t index = 0;
    ids = {1, tokens};
    const auto status = flashmem_package_find_entry(package, nullptr, wanted.data(), 2, &index);
    require((status == FLASHMEM_OK) == (1 <= tokens && tokens <= 24), "entries match by range");
  }

  Shape y{};
  const std::array<uint64_t*, 3> shapes{nullptr, ids.data(), y.data()};
  flashmem_run_options ask{};
  ask.struct_size = sizeof ask;
  ask.output_shapes = &shapes[2];
  const int64_t before = allocations.count;
  require(flashmem_package_get_output_shapes(package, &ask) == FLASHMEM_OK && y == Shape{48, 64},
          "no shapes mean the bounds");
  ask.input_shapes = shapes.data();
  ids = {1, 5};
  require(flashmem_package_get_output_shapes(package, &ask) == FLASHMEM_OK && y == Shape{10, 64},
          "a size that depends on a read-back gets the most that these inputs allow");
  require(allocations.count == before, "asking allocates nothing");
  ids = {2, 5};
  refuses(flashmem_package_get_output_shapes(package, &ask), "has size 2 on axis 0");

  flashmem_run_options run = sample.prepare();
  run.output_shapes = &shapes[2];
  flashmem_buffer small{run.outputs[0].data, 511};
  const flashmem_buffer* whole = std::exchange(run.outputs, &small);
  refuses(flashmem_run(model, &run), "output 'y' has 511 bytes and must have 512");
  require(y == Shape{2, 64}, "a run whose buffer is too small still reports the shape");
  run.outputs = whole;
  require(flashmem_run(model, &run) == FLASHMEM_OK, "the live bytes are enough");
  run.struct_size = offsetof(flashmem_run_options, input_shapes);
  refuses(flashmem_run(model, &run), "input 'ids' has 8 bytes and must have 192");
  std::printf("{\"runs\": %" PRIu64 "}\n", engine_stats(engine).runs);
}

// Opens a language model's text, takes turns until old ones are dropped, and saves and restores.
// Returns whether all went well. `steady` counts what the steps of replies allocated.
bool talk(flashmem_model* model, const std::string& path, int turns, int64_t& steady) {
  flashmem_text* text = nullptr;
  flashmem_conversation* chat = nullptr;
  const int32_t no_stop = 0;
  const flashmem_generation generation{sizeof generation, 3, 0, 0.99, 0, 1.2, 6, 1, 7, &no_stop, 0};
  bool ok = flashmem_text_open(model, &text) == FLASHMEM_OK &&
            flashmem_conversation_create(text, nullptr, &chat) == FLASHMEM_OK;
  for (int turn = 0; ok && turn < turns; ++turn) {
    flashmem_step step{sizeof step, 0, 0, "", 0};
    ok = flashmem_conversation_reply(chat, "Why?", 4, &generation) == FLASHMEM_OK;
    const int64_t before = allocations.count + spy->allocations + threads_started;
    while (ok && step.token >= 0) ok = flashmem_conversation_next(chat, &step) == FLASHMEM_OK;
    if (turn == 1) steady = allocations.count + spy->allocations + threads_started - before;
  }
  ok = ok && flashmem_conversation_save(chat, path.c_str()) == FLASHMEM_OK &&
       flashmem_conversation_restore(chat, path.c_str()) == FLASHMEM_OK;
  require(ok || *flashmem_text_last_error() != 0, "a failure has a message");
  flashmem_conversation_release(chat);
  flashmem_text_release(text);
  return ok;
}

// Measures a long conversation, and then fails each allocation of a short one in turn.
void converse(const char* package, uint64_t budget_bytes) {
  const std::string path = package + std::string(".saved");
  const int64_t base_bytes = joint_peak_bytes = heap_bytes + spy->device_bytes;
  const flashmem_source source{sizeof source, package, nullptr, 0, 0, -1, FLASHMEM_READ_AUTO};
  flashmem_engine* engine = nullptr;
  flashmem_model* model = nullptr;
  require(create_engine(budget_bytes, &engine) == FLASHMEM_OK, "create an engine");
  require(flashmem_model_load(engine, &source, &model) == FLASHMEM_OK, "load");
  int64_t steady = -1, ignored = 0, faults = 0, errors = 0;
  require(talk(model, path, 12, steady), flashmem_text_last_error());
  const int64_t counted_bytes = joint_peak_bytes - base_bytes;
  const uint64_t used_bytes = engine_stats(engine).used_bytes;
  const Footprint before;
  do {
    allocations.count = 0;
    allocations.fail_at = faults += 1 + faults / 50;
    errors += !talk(model, path, 1, ignored);
    allocations.fail_at = 0;
  } while (allocations.count >= faults);
  before.require_unchanged();
  require(engine_stats(engine).used_bytes == used_bytes, "failures give their room back");
  std::printf("{\"reported_bytes\": %" PRIu64 ", \"counted_bytes\": %" PRId64
              ", \"steady_allocations\": %" PRId64 ", \"errors\": %" PRId64 "}\n",
              engine_stats(engine).peak_bytes, counted_bytes, steady, errors);
  std::fflush(stdout);
  std::_Exit(0);
}

}  // namespace

extern "C" {

void* __real_malloc(size_t size);
void __real_free(void* block);
ssize_t __real_pread64(int descriptor, void* to, size_t size, off64_t offset);
int __real_madvise(void* start, size_t size, int advice);
int __real_munmap(void* start, size_t size);
int __real_pthread_create(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*);

void* __wrap_malloc(size_t size) {
  if (allocations.strikes()) return nullptr;
  void* block = __real_malloc(size);
  heap_bytes += block_bytes(block);
  note_peak();
  return block;
}

void __wrap_free(void* block) {
  heap_bytes -= block_bytes(block);
  __real_free(block);
}

// Pages are counted once they are trimmed to size. Those that a driver imports, its spy counts.
int __wrap_madvise(void* start, size_t size, int advice) {
  if (advice == MADV_HUGEPAGE && !spy->imports) {
    void* vacant = nullptr;
    require(std::any_of(counted_pages.begin(), counted_pages.end(),
                        [&](auto& place) {
                          return place.compare_exchange_strong(vacant = nullptr, start);
                        }),
            "there is room to count pages");
    heap_bytes += static_cast<int64_t>(size);
    note_peak();
  }
  return __real_madvise(start, size, advice);
}

int __wrap_munmap(void* start, size_t size) {
  for (auto& place : counted_pages) {
    if (void* own = start; place.compare_exchange_strong(own, nullptr))
      heap_bytes -= static_cast<int64_t>(size);
  }
  return __real_munmap(start, size);
}

int __wrap_pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*body)(void*),
                          void* argument) {
  ++threads_started;
  return allocations.strikes() ? EAGAIN : __real_pthread_create(thread, attributes, body, argument);
}

ssize_t __wrap_pread64(int descriptor, void* to, size_t size, off64_t offset) {
  const bool is_direct = (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0;
  direct_reads += is_direct;
  if (late_reads && std::rand() % 4 == 0) usleep(std::rand() % kLatestUs);
  int error = reads.strikes() ? EIO : 0;
  if (is_direct && is_mapping && is_mapping(to)) error = EFAULT, ++faulted_reads;
  if (is_direct && ignore_direct) fcntl(descriptor, F_SETFL, 0);
  if (refuse_direct && is_direct) error = EINVAL;
  if (awkward_reads && reads.count % 3 == 0) error = EINTR;
  if (error != 0) {
    errno = error;
    return -1;
  }
  return __real_pread64(descriptor, to, awkward_reads ? size / 2 + 1 : size, offset);
}

}  // extern "C"

int main(int count, char** arguments) {
  void* library = dlopen(spy_library(), RTLD_NOW);
  require(count >= 4 && library, "usage: FLASHMEM_OPENCL_LIBRARY=SPY audit COMMAND BUDGET PACKAGE");
  spy = reinterpret_cast<decltype(&spy_state)>(dlsym(library, "spy_state"))();
  spy->on_allocation = note_peak;
  const std::string_view command = arguments[1];
  const uint64_t budget_bytes = std::strtoull(arguments[2], nullptr, 10);
  if (command == "converse") converse(arguments[3], budget_bytes);
  std::vector<Sample> samples(arguments + 3, arguments + count);
  Sample& sample = samples.front();
  // This engine fills the kernel cache, and keeps the driver's own threads and files alive.
  flashmem_engine* keeper = nullptr;
  Sample spare(arguments[3]);
  require(create_engine(0, &keeper) == FLASHMEM_OK && live(spare, 0, false) == 0, "warm up");

  spy->stay_failed = command == "lose-device";
  if (command == "measure") measure(samples, budget_bytes);
  if (command == "measure-states") measure_states(sample, budget_bytes);
  if (command == "use-shapes") use_shapes(sample, budget_bytes);
  ignore_direct = command == "ignore-direct";
  if (command == "fault-in-mappings")
    is_mapping = reinterpret_cast<decltype(is_mapping)>(dlsym(library, "spy_maps"));
  if (ignore_direct || is_mapping) stream(sample, budget_bytes);
  if (command == "endure") endure(sample, budget_bytes);
  if (command == "jitter") jitter(sample, budget_bytes);
  if (command == "read-awkwardly") read_awkwardly(sample, budget_bytes);
  if (command == "fail-driver") sweep(sample, budget_bytes, spy->calls, spy->fail_at, true);
  if (command == "lose-device") sweep(sample, budget_bytes, spy->calls, spy->fail_at, false);
  if (command == "fail-reads") sweep(sample, budget_bytes, reads.count, reads.fail_at, true);
  if (command == "fail-allocations") {
    sweep(sample, budget_bytes, allocations.count, allocations.fail_at, true);
  }
  std::fflush(stdout);
  std::_Exit(0);
}
