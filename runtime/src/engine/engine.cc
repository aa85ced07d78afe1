#include "engine/engine.h"

#include <dlfcn.h>
#include <malloc.h>

#include <cinttypes>

#include "engine/kernel_cache.h"

namespace flashmem {
namespace {

uint64_t as_limit(uint64_t budget_bytes) {
  return budget_bytes == 0 ? kNoBudget : std::min(budget_bytes, kNoBudget);
}

// A driver may take its memory from malloc, and that keeps what is freed until it is told.
void return_free_heap([[maybe_unused]] Lock& lock) {
#ifdef __GLIBC__
  const Unlocked unlocked(lock);
  malloc_trim(0);
#elif defined(__BIONIC__)
  constexpr int kPurge = -101;  // M_PURGE. Before API 26 there is no mallopt to link with.
  const Unlocked unlocked(lock);
  if (void* found = dlsym(RTLD_DEFAULT, "mallopt"))
    reinterpret_cast<int (*)(int, int)>(found)(kPurge, 0);
#endif
}

void throw_outcome(const Run& run) {
  if (run.error) std::rethrow_exception(run.error);
  if (run.stop == FLASHMEM_CANCELLED) fail(run.stop, "the run was cancelled");
  if (run.stop == FLASHMEM_CLOSED) {
    fail(run.stop, "the %s was closed before its run ended; close it after its last run",
         run.options.state ? "model or state" : "model");
  }
}

}  // namespace

Engine::Engine(const flashmem_engine_options& options)
    : options_(options), cache_dir_(kernel_cache_dir(options.cache_dir)) {
  ledger_.set_budget(as_limit(options.budget_bytes));
  open_first_machine();
}

// A budget below them is refused by the first load, which knows the smallest that works.
void Engine::charge_own_bytes() {
  own_charge_ = Charge();
  own_charge_ = Charge(ledger_, std::min(own_bytes(), ledger_.free_bytes()));
}

flashmem_device_info Engine::device_info() {
  const Lock lock(mutex_);
  return device_info_;
}

Engine::~Engine() { close(); }

void Engine::refuse_inside_run() {
  const Lock lock(mutex_);
  if (runs_.is_inside_run()) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "the engine was called from inside one of its runs, as by a signal handler; make the call "
         "after the run, or from another thread");
  }
}

void Engine::close() noexcept {
  {
    const Lock lock(mutex_);
    if (runs_.is_inside_run()) {
      runs_.running()->closes_engine = true;
      runs_.stop(*runs_.running(), FLASHMEM_CLOSED);
      return;
    }
  }
  const std::lock_guard resizing(resize_mutex_);
  Lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  if (runs_.running()) runs_.stop(*runs_.running(), FLASHMEM_CLOSED);
  const Turn turn(runs_, lock);
  while (!models_.empty()) unload(lock, *models_.back());
  stats_.bytes_read += machine_->streamer.bytes_read();
  stats_.bytes_mapped += machine_->streamer.bytes_mapped();
  std::unique_ptr<Machine> machine = std::move(machine_);
  runs_.close(lock);
  const Unlocked unlocked(lock);
  machine.reset();
  own_charge_ = Charge();
}

void Engine::close(Model& model) noexcept {
  Lock lock(mutex_);
  model.closed = true;
  if (!model.source) return;
  if (runs_.is_inside_run()) {
    runs_.running()->closes_models = true;
    if (runs_.running()->model == &model) runs_.stop(*runs_.running(), FLASHMEM_CLOSED);
    return;
  }
  const Turn turn(runs_, lock);
  if (model.source) unload(lock, model);
}

// Finishes the closes that were asked for from inside a run.
void Engine::close_deferred(Lock& lock, const Run& run) {
  if (run.closes_engine) {
    const Unlocked unlocked(lock);
    close();
  } else if (run.closes_models) {
    const Turn turn(runs_, lock);
    for (size_t i = models_.size(); i-- > 0;) {
      free_released_states(*models_[i]);
      if (models_[i]->closed) unload(lock, *models_[i]);
    }
  }
}

std::unique_ptr<Source> Engine::unload(Lock& lock, Model& model) {
  model.closed = true;
  runs_.forget(model);
  machine_->pager.forget(lock, model);
  model.build.reset();
  model.functions = decltype(model.functions)();
  model.own_state = State();
  for (State& state : model.states) state = State();
  std::unique_ptr<Source> source = std::move(model.source);
  model.charge = Charge();
  models_.erase(std::find_if(models_.begin(), models_.end(),
                             [&](const auto& other) { return other.get() == &model; }));
  if (models_.empty()) machine_->pager.make_room(lock, kNoBudget);
  return source;
}

void Engine::require_open(const Model* model) const {
  if (closed_) fail(FLASHMEM_CLOSED, "the engine is closed; make a new one");
  if (model && model->closed) {
    fail(FLASHMEM_CLOSED, "%s is closed; load it again", model->package.name.c_str());
  }
}

uint64_t Engine::fixed_bytes() const {
  uint64_t total_bytes = own_bytes();
  for (const auto& model : models_) total_bytes += model->charge.size_bytes();
  return total_bytes;
}

uint64_t Engine::min_working_bytes() const {
  uint64_t most_bytes = 0;
  for (const auto& model : models_) {
    most_bytes = std::max(most_bytes, model->package.min_working_bytes());
  }
  return most_bytes;
}

// Names only what could save that much.
static const char* other_remedy(const Package& package, uint64_t missing_bytes, bool alone) {
  constexpr uint64_t kSmallestSlotsBytes = 32 << 10;
  const uint64_t slot_bytes = package.needs.min_slot_bytes;
  const uint64_t saved_bytes = slot_bytes - std::min(slot_bytes, kSmallestSlotsBytes);
  const uint64_t state_bytes = package.program.state_bytes;
  if (missing_bytes <= saved_bytes) return ", or compile with a smaller page size";
  if (missing_bytes - saved_bytes >= package.arena_bytes + state_bytes) {
    return alone ? "" : ", or close another model";
  }
  return state_bytes > package.arena_bytes
             ? ", or compile with less state, as a lower maximum length gives"
             : ", or compile for smaller inputs, which need fewer activations";
}

void Engine::require_budget(uint64_t budget_bytes, const Package* added) const {
  const Package* largest = added;
  for (const auto& model : models_) {
    if (!largest || model->package.min_working_bytes() > largest->min_working_bytes()) {
      largest = &model->package;
    }
  }
  // What a package states holds on every device, so that a budget that works on one is a fair test.
  const uint64_t needed_bytes = std::max(fixed_bytes() + (added ? added->fixed_bytes() : 0) +
                                             (largest ? largest->min_working_bytes() : 0),
                                         largest ? largest->min_budget_bytes : 0);
  if (budget_bytes >= needed_bytes) return;
  if (!largest) {
    fail(FLASHMEM_BUDGET_TOO_SMALL, "budget %s is too small for an engine; give at least %s",
         SizeText(budget_bytes).c_str(), SizeText(needed_bytes).c_str());
  }
  const bool alone = models_.size() + (added ? 1 : 0) == 1;
  fail(FLASHMEM_BUDGET_TOO_SMALL,
       "budget %s is too small for %s%s: it needs at least %" PRIu64
       " bytes, or %s (%s for activations, %s for pages, %s for staging, state and bookkeeping); "
       "raise it%s",
       SizeText(budget_bytes).c_str(), (added ? added : largest)->name.c_str(),
       alone ? "" : " beside the engine's other models", needed_bytes,
       SizeText(needed_bytes, true).c_str(), SizeText(largest->arena_bytes).c_str(),
       SizeText(largest->needs.min_slot_bytes).c_str(),
       SizeText(needed_bytes - largest->arena_bytes - largest->needs.min_slot_bytes).c_str(),
       other_remedy(*largest, needed_bytes - budget_bytes, alone));
}

// Drains until begun runs can finish in a budget that also holds `extra_bytes`.
void Engine::drain_to_fit(Turn& turn, uint64_t budget_bytes, uint64_t extra_bytes) {
  turn.drain_until([&] {
    const uint64_t begun_bytes = runs_.begun_bytes();
    return begun_bytes == 0 || fixed_bytes() + extra_bytes + begun_bytes <= budget_bytes;
  });
}

void Engine::set_budget(uint64_t budget_bytes) {
  refuse_inside_run();
  const uint64_t limit_bytes = as_limit(budget_bytes);
  const std::lock_guard resizing(resize_mutex_);
  Lock lock(mutex_);
  require_open(nullptr);
  require_budget(limit_bytes, nullptr);
  Turn turn(runs_, lock);
  drain_to_fit(turn, limit_bytes, 0);
  const uint64_t old_bytes = ledger_.budget_bytes();
  if (limit_bytes < old_bytes) settle_builds(lock);
  if (machine_->device->share_blocks(limit_bytes == kNoBudget)) {
    machine_->pager.make_room(lock, kNoBudget);
  }
  if (limit_bytes < old_bytes) machine_->pager.make_room(lock, old_bytes - limit_bytes);
  ledger_.set_budget(limit_bytes);
  if (own_charge_.size_bytes() < own_bytes()) charge_own_bytes();
  turn.give_up();
  if (limit_bytes < old_bytes) return_free_heap(lock);
}

void Engine::trim() {
  refuse_inside_run();
  const std::lock_guard resizing(resize_mutex_);
  Lock lock(mutex_);
  require_open(nullptr);
  Turn turn(runs_, lock);
  machine_->pager.make_room(lock, kNoBudget);
  turn.give_up();
  return_free_heap(lock);
}

void Engine::set_pipeline(std::vector<Model*> models) {
  const Lock lock(mutex_);
  require_open(nullptr);
  for (const Model* model : models) require_open(model);
  runs_.set_pipeline(std::move(models));
}

void Engine::prefetch(Model& model) {
  Lock lock(mutex_);
  require_open(&model);
  std::optional<Turn> turn;
  if (runs_.empty()) turn.emplace(runs_, lock);
  require_open(&model);
  if (!runs_.empty()) {
    runs_.hint(model);
    return;
  }
  Pager& pager = machine_->pager;
  std::optional<Arena> arena;
  runs_.mark_expected(model);
  pager.arrange(lock, model, arena, false);
  pager.recycle(arena);
  pager.warm(model, model.package.program.entries[model.last_entry]);
  pager.cache().warm(lock, model);
}

void Engine::copy_heat(Model& model, uint64_t first, uint64_t count, float* to, const float* from) {
  const size_t pages = model.heat.size();
  if (first > pages || count > pages - first) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "%s has %zu expert pages, too few for %" PRIu64 " from number %" PRIu64 "; check both",
         model.package.name.c_str(), pages, count, first);
  }
  const auto is_count = [](float heat) { return heat >= 0 && heat <= 1e30F; };
  if (from && !std::all_of(from, from + count, is_count)) {
    fail(FLASHMEM_INVALID_ARGUMENT, "a heat is negative or not finite; give what get_heat gave");
  }
  const Lock lock(mutex_);
  require_open(&model);
  std::copy_n(from ? from : model.heat.data() + first, count,
              from ? model.heat.data() + first : to);
}

void Engine::read_attachment(Model& model, size_t index, void* to, uint64_t size_bytes) {
  refuse_inside_run();
  Lock lock(mutex_);
  const Turn turn(runs_, lock);  // Keeps the file open.
  require_open(&model);
  const Unlocked unlocked(lock);
  model.package.read_attachment(*model.source, index, to, size_bytes);
}

void Engine::run(Model& model, const flashmem_run_options& options, State* state,
                 std::vector<flashmem_span>* spans) {
  refuse_inside_run();
  check_arguments(model.package, options);
  Run run;
  Lock lock(mutex_);
  runs_.run(lock, model, options, state_for_run(lock, model, state), run, spans);
  close_deferred(lock, run);
  throw_outcome(run);
}

void Engine::submit(Model& model, const flashmem_run_options& options, State* state, Run& run) {
  check_arguments(model.package, options);
  Lock lock(mutex_);
  runs_.submit(model, options, state_for_run(lock, model, state), run);
}

bool Engine::is_queued(const Run& run) {
  const Lock lock(mutex_);
  return run.queued;
}

void Engine::wait(Run& run) {
  Lock lock(mutex_);
  runs_.wait(lock, run);
  throw_outcome(run);
}

void Engine::cancel(Run& run, bool and_wait) {
  Lock lock(mutex_);
  runs_.stop(run, FLASHMEM_CANCELLED);
  if (and_wait) runs_.wait(lock, run);
}

flashmem_engine_stats Engine::stats() {
  const Lock lock(mutex_);
  const Ledger::Totals totals = ledger_.totals();
  flashmem_engine_stats stats = stats_;
  runs_.report(stats);
  stats.budget_bytes = totals.budget_bytes == kNoBudget ? 0 : totals.budget_bytes;
  stats.used_bytes = totals.used_bytes;
  stats.peak_bytes = totals.peak_bytes;
  stats.models = models_.size();
  if (machine_) {
    stats.bytes_read += machine_->streamer.bytes_read();
    stats.bytes_mapped += machine_->streamer.bytes_mapped();
  }
  return stats;
}

flashmem_model_stats Engine::stats(const Model& model) {
  const Lock lock(mutex_);
  flashmem_model_stats stats = model.stats;
  stats.peak_bytes = ledger_.totals().peak_bytes;
  stats.kept_bytes = model.kept_bytes;
  stats.cached_bytes = model.cached_bytes;
  stats.read_route = model.read_route;
  stats.slot_route = model.slot_route;
  return stats;
}

}  // namespace flashmem
