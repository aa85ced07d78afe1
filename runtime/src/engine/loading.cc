// The part of an engine that opens a device, and loads a model onto it.
#include <cstdio>

#include "engine/engine.h"
#include "engine/kernels.h"
#include "engine/limits.h"

namespace flashmem {
namespace {

// A load sets aside this much for cached kernel binaries, and this multiple of the encoded program
// for decoding it, if the budget has them.
constexpr uint64_t kBinaryScratchBytes = 4 << 20;
constexpr uint64_t kDecodingFactor = 16;
constexpr uint64_t kBothApis = FLASHMEM_API_OPENCL | FLASHMEM_API_VULKAN;

size_t choose_readers(const flashmem_engine_options& options) {
  // Readers mostly wait for the flash, so even two cores keep four busy.
  const size_t by_cores = std::max(4U, std::thread::hardware_concurrency());
  return std::min<size_t>(options.readers != 0 ? options.readers : by_cores, kMaxReaders);
}

Window choose_window(const flashmem_engine_options& options, const flashmem_device_info& device) {
  Window window{128, device.type == FLASHMEM_DEVICE_GPU ? 32'000'000'000U : 500'000'000U, 1024};
  if (is_phone(device)) window = {32, 2'000'000'000, 128};  // That is a few milliseconds' work.
  if (options.max_queued_flops != 0) window.flops = std::min(options.max_queued_flops, kNoBudget);
  if (options.max_queued_launches != 0) {
    window.launches = window.stepping_launches = options.max_queued_launches;
  }
  return window;
}

}  // namespace

struct Engine::Loading {
  std::unique_ptr<Source> source;  // The model has it, unless it has failed.
  Header header;
  uint64_t other_apis = 0;  // That the package has, and the engine could still change to.
  std::string program_bytes{};
};

Engine::Machine::Machine(Engine& engine, std::unique_ptr<Device> opened)
    : device(std::move(opened)),
      route(*device, engine.options_.upload_route),
      streamer(*device, route, engine.ledger_, engine.mutex_, engine.progress_,
               choose_readers(engine.options_), engine.options_.read_bytes_per_second),
      pager(*device, engine.ledger_, streamer, engine.models_),
      executor(*device, pager, streamer, engine.runs_, engine.progress_,
               choose_window(engine.options_, device->info())) {}

std::unique_ptr<Engine::Machine> Engine::open_machine(uint64_t api, uint32_t device_type) {
  return std::make_unique<Machine>(
      *this,
      choose_device(api, device_type, options_.device_index).open(options_.low_priority != 0));
}

void Engine::use_machine(Lock& lock, std::unique_ptr<Machine> machine, const char* reason) {
  machine_.swap(machine);
  machine_->device->share_blocks(ledger_.budget_bytes() == kNoBudget);
  runs_.open(machine_->pager, machine_->executor);
  device_info_ = machine_->device->info();
  stats_.api = device_info_.api;
  std::snprintf(stats_.api_reason, sizeof stats_.api_reason, "%s", reason);
  charge_own_bytes();
  if (!machine) return;
  stats_.bytes_read += machine->streamer.bytes_read();
  stats_.bytes_mapped += machine->streamer.bytes_mapped();
  const Unlocked unlocked(lock);
  machine.reset();
}

void Engine::open_first_machine() {
  const Clock::time_point start = Clock::now();
  const auto open = [&](uint64_t api, const char* reason) {
    std::unique_ptr<Machine> machine = open_machine(api, options_.device_type);
    Lock lock(mutex_);
    use_machine(lock, std::move(machine), reason);
  };
  try {
    open(may_change_api() ? uint64_t{FLASHMEM_API_OPENCL} : options_.api, "");
  } catch (const Error& first) {
    if (!may_change_api() || first.status() != FLASHMEM_NO_DEVICE ||
        options_.device_type == FLASHMEM_DEVICE_BY_INDEX)
      throw;
    try {
      open(FLASHMEM_API_VULKAN, first.what());
    } catch (const Error&) {
      throw first;
    }
  }
  stats_.context_ms = ms_since(start);
}

// The other API numbers its devices differently, so an index gives way to the device's type.
void Engine::change_api(Lock& lock, const char* reason) {
  const Clock::time_point start = Clock::now();
  const bool has_index = options_.device_type == FLASHMEM_DEVICE_BY_INDEX;
  const uint64_t api = kBothApis - device_info_.api;
  const uint32_t type = has_index ? device_info_.type : options_.device_type;
  machine_->pager.make_room(lock, kNoBudget);
  std::unique_ptr<Machine> machine;
  try {
    const Unlocked unlocked(lock);
    machine = open_machine(api, type);
  } catch (const Error& error) {
    fail(error.status(), "%s. It was tried because %s", error.what(), reason);
  }
  use_machine(lock, std::move(machine), reason);
  stats_.context_ms += ms_since(start);
}

// As much of `wanted_bytes` as evicting can free.
Charge Engine::set_aside(Lock& lock, uint64_t wanted_bytes) {
  machine_->pager.make_room(lock, wanted_bytes);
  return {ledger_, std::min(wanted_bytes, ledger_.free_bytes()), 0};
}

// With the turn. What is planned afterwards can count on the room that they held.
void Engine::settle_builds(Lock& lock) {
  for (size_t i = 0; i < models_.size(); ++i) {
    if (const std::shared_ptr<Build> build = models_[i]->build) {
      const Unlocked unlocked(lock);
      build->settle();
    }
  }
}

std::shared_ptr<Model> Engine::load(const flashmem_source& where) {
  refuse_inside_run();
  const Clock::time_point start = Clock::now();
  std::unique_ptr<Source> source = Source::open(where);
  const Header header = read_header(*source);
  Loading loading{std::move(source), header};

  const std::lock_guard resizing(resize_mutex_);
  Lock lock(mutex_);
  require_open(nullptr);
  Turn turn(runs_, lock);
  settle_builds(lock);
  loading.other_apis = may_change_api() ? kBothApis - device_info_.api : 0;
  std::shared_ptr<Model> model;
  try {
    model = load_here(lock, turn, loading);
  } catch (const Error& error) {
    if (error.status() != FLASHMEM_UNSUPPORTED || std::exchange(loading.other_apis, 0) == 0) throw;
    change_api(lock, error.what());
    model = load_here(lock, turn, loading);
  }
  model->stats.load_ms = ms_since(start);
  return model;
}

// Has the turn when it fails.
std::shared_ptr<Model> Engine::load_here(Lock& lock, Turn& turn, Loading& loading) {
  const uint64_t decoding_bytes =
      kBinaryScratchBytes + kDecodingFactor * loading.header.program_bytes;
  const uint64_t building_bytes = kBinaryScratchBytes + loading.header.program_bytes;
  const uint64_t budget_bytes = ledger_.budget_bytes();
  Pager& pager = machine_->pager;
  drain_to_fit(turn, budget_bytes, decoding_bytes);
  Charge scratch = set_aside(lock, decoding_bytes);

  std::shared_ptr<Model> model;
  {
    const Unlocked unlocked(lock);
    loading.program_bytes = read_program_bytes(*loading.source, loading.header);
    model = std::make_shared<Model>(loading.program_bytes, loading.header, loading.source->name(),
                                    machine_->route.footprint());
  }
  const Package& package = model->package;
  loading.other_apis &= package.program.apis();
  if (!(package.program.apis() & device_info_.api)) {
    const char* own = api_name(package.program.apis());
    if (loading.other_apis != 0) {
      fail(FLASHMEM_UNSUPPORTED, "%s has kernels only for %s", package.name.c_str(), own);
    }
    fail(FLASHMEM_UNSUPPORTED,
         "%s has kernels only for %s, and the engine runs on %s; make an engine for %s, or compile "
         "with --api both",
         package.name.c_str(), own, api_name(device_info_.api), own);
  }
  check_limits(package, *machine_->device, machine_->route);
  require_budget(budget_bytes, &package);
  scratch.use(package.bookkeeping_bytes + loading.program_bytes.size());
  drain_to_fit(turn, budget_bytes, package.fixed_bytes() + building_bytes);

  scratch = Charge();
  pager.make_room(lock, package.fixed_bytes() + building_bytes);
  model->charge = Charge(ledger_, package.fixed_bytes());
  scratch = set_aside(lock, building_bytes);
  scratch.use(loading.program_bytes.size());
  model->allotment.plan_streaming(kNoBudget, machine_->streamer.readers());
  model->comfortable_bytes = model->allotment.total_bytes();
  models_.push_back(model);
  model->source = std::move(loading.source);
  try {
    allocate(*model, model->own_state);
    // The first reads overlap the kernels' build.
    if (models_.size() == 1 && pager.plan_first(lock, *model, scratch.size_bytes())) {
      pager.warm(*model, package.program.entries.front());
    }
    build_kernels(lock, turn, *model, loading, std::move(scratch));
  } catch (...) {
    turn.take();
    loading.source = unload(lock, *model);
    throw;
  }
  return model;
}

void Engine::build_kernels(Lock& lock, Turn& turn, Model& model, Loading& loading, Charge scratch) {
  const uint64_t room_bytes = machine_->pager.room_bytes();
  const auto can_run = [&](const auto& other) {
    return other.get() == &model || other->package.min_working_bytes() <= room_bytes;
  };
  const bool others_can_run = std::all_of(models_.begin(), models_.end(), can_run);
  // While another API could serve, the load must learn of every kernel that this one rejects.
  const bool starts_early = options_.start_early && loading.other_apis == 0 && others_can_run &&
                            model.package.min_working_bytes() <= room_bytes;
  if (others_can_run) turn.give_up();
  std::shared_ptr<KernelBuild> build;
  {
    const Unlocked unlocked(lock);
    auto own = std::make_shared<KernelBuild>(model, std::move(loading.program_bytes),
                                             std::move(scratch), *machine_->device, cache_dir_);
    starts_early ? own->await_first() : own->await_all();
    model.stats.kernels_compiled = own->missing();
    if (!own->has_succeeded()) build = std::move(own);
  }
  model.build = std::move(build);
}

}  // namespace flashmem
