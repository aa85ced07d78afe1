// The part of an engine that grows after a load: states, and the memory that callers charge.
#include <cinttypes>

#include "engine/engine.h"

namespace flashmem {

// Charges the model for that many states and bytes. Called with resize_mutex_.
void Engine::grow(Lock& lock, Turn& turn, Model& model, size_t states, uint64_t caller_bytes,
                  const char* what) {
  // This can change during any wait: a refund needs no turn, and nor does using what is reserved.
  const auto extra_bytes = [&] {
    return model.fixed_bytes(model.state_count() + states, model.caller_bytes + caller_bytes) -
           model.fixed_bytes(model.state_count(), model.caller_bytes);
  };
  const uint64_t budget_bytes = ledger_.budget_bytes();
  const auto require_room = [&] {
    require_open(&model);
    const uint64_t needed_bytes = fixed_bytes() + extra_bytes() + min_working_bytes();
    if (needed_bytes <= budget_bytes) return;
    fail(FLASHMEM_BUDGET_TOO_SMALL,
         "budget %s is too small for %s with %s, which takes %s: it needs at least %" PRIu64
         " bytes, or %s; raise it%s",
         SizeText(budget_bytes).c_str(), model.package.name.c_str(), what,
         SizeText(extra_bytes()).c_str(), needed_bytes, SizeText(needed_bytes, true).c_str(),
         model.states.empty() ? "" : ", or close a conversation or other state");
  };
  if (extra_bytes() != 0) settle_builds(lock);
  for (uint64_t provided_bytes = 0; provided_bytes < extra_bytes();) {
    require_room();
    provided_bytes = extra_bytes();
    drain_to_fit(turn, budget_bytes, provided_bytes);
    machine_->pager.make_room(lock, provided_bytes);
  }
  require_open(&model);
  model.charge.resize(model.charge.size_bytes() + extra_bytes());
}

// After a change that frees memory.
void Engine::recharge(Model& model) {
  model.charge.resize(model.fixed_bytes(model.state_count(), model.caller_bytes));
}

void Engine::charge(Model& model, uint64_t size_bytes) {
  constexpr uint64_t kMostBytes = uint64_t{1} << 48;
  {
    // What is reserved needs no turn, so it never holds a run up.
    const Lock lock(mutex_);
    require_open(&model);
    const uint64_t reserved_bytes = model.package.program.reserved_bytes;
    if (size_bytes <= reserved_bytes - std::min(reserved_bytes, model.caller_bytes)) {
      model.caller_bytes += size_bytes;
      return;
    }
  }
  if (size_bytes > kMostBytes) {
    fail(FLASHMEM_INVALID_ARGUMENT, "%" PRIu64 " bytes cannot be allocated; check the size",
         size_bytes);
  }
  refuse_inside_run();
  const std::lock_guard resizing(resize_mutex_);
  Lock lock(mutex_);
  Turn turn(runs_, lock);
  require_open(&model);
  grow(lock, turn, model, 0, size_bytes, "more host memory");
  model.caller_bytes += size_bytes;
}

void Engine::refund(Model& model, uint64_t size_bytes) noexcept {
  const Lock lock(mutex_);
  if (model.closed) return;
  model.caller_bytes -= std::min(model.caller_bytes, size_bytes);
  recharge(model);
}

void Engine::zero(const Model& model, const State& state) {
  Queue& queue = machine_->device->compute();
  for (size_t i = 0; i < state.buffers.size(); ++i) {
    queue.zero(*state.buffers[i], model.package.program.state_parts[i]);
    queue.finish();
  }
}

// The model has been charged for it. On failure the state is unchanged.
void Engine::allocate(const Model& model, State& state) {
  const std::vector<uint64_t>& parts = model.package.program.state_parts;
  State fresh;
  fresh.buffers.reserve(parts.size());
  for (const uint64_t size_bytes : parts) {
    fresh.buffers.push_back(machine_->device->make(Extent::buffer(size_bytes), Use::kReadWrite));
  }
  zero(model, fresh);
  state = std::move(fresh);
}

// `state` is not yet among those that the model counts.
void Engine::add_state(Lock& lock, Turn& turn, Model& model, State& state, const char* what) {
  grow(lock, turn, model, 1, 0, what);
  try {
    allocate(model, state);
  } catch (...) {
    recharge(model);
    throw;
  }
}

State& Engine::create_state(Model& model) {
  refuse_inside_run();
  if (model.package.program.state_bytes == 0) {
    fail(FLASHMEM_INVALID_ARGUMENT, "%s keeps no state between runs; run it without one",
         model.package.name.c_str());
  }
  std::list<State> made(1);
  const std::lock_guard resizing(resize_mutex_);
  Lock lock(mutex_);
  Turn turn(runs_, lock);
  require_open(&model);
  if (!model.own_state_used) std::swap(made.front(), model.own_state);
  if (made.front().buffers.empty()) {
    add_state(lock, turn, model, made.front(),
              model.states.empty() ? "a state beside its own, which runs have used since its reset"
                                   : "one more state");
  }
  model.states.splice(model.states.end(), made);
  return model.states.back();
}

// Returns with the model open, and releases the lock only to make the model's own state again.
State* Engine::state_for_run(Lock& lock, Model& model, State* named) {
  require_open(&model);
  if (named || model.package.program.state_bytes == 0) return named;
  while (model.own_state.buffers.empty()) {
    std::unique_lock resizing(resize_mutex_, std::defer_lock);
    {
      const Unlocked unlocked(lock);
      refuse_inside_run();
      resizing.lock();
    }
    Turn turn(runs_, lock);
    require_open(&model);
    if (model.own_state.buffers.empty()) {
      add_state(lock, turn, model, model.own_state, "a state for runs that name none");
    }
    require_open(&model);
  }
  model.own_state_used = true;
  return &model.own_state;
}

void Engine::reset_state(Model& model) {
  refuse_inside_run();
  Lock lock(mutex_);
  Turn turn(runs_, lock);
  turn.drain_until([&] { return !runs_.has_begun(model.own_state); });
  require_open(&model);
  zero(model, model.own_state);
  model.own_state_used = runs_.has_queued(model.own_state);
}

void Engine::release(Model& model, State& state) noexcept {
  Lock lock(mutex_);
  if (!model.source) return;  // Its memory went with the model's.
  runs_.forget(state);
  if (runs_.is_inside_run()) {
    state.released = runs_.running()->closes_models = true;
    return;
  }
  const Turn turn(runs_, lock);
  state.released = true;
  if (model.source) free_released_states(model);
}

void Engine::free_released_states(Model& model) noexcept {
  model.states.remove_if([](const State& state) { return state.released; });
  recharge(model);
}

void Engine::copy_state(Model& model, State& state, size_t buffer, uint64_t offset,
                        uint64_t size_bytes, void* to, const void* from) {
  refuse_inside_run();
  const std::vector<uint64_t>& parts = model.package.program.state_parts;
  if (buffer >= parts.size()) {
    fail(FLASHMEM_INVALID_ARGUMENT, "the state of %s has no buffer %zu; choose from 0 to %zu",
         model.package.name.c_str(), buffer, parts.size() - 1);
  }
  if (offset > parts[buffer] || size_bytes > parts[buffer] - offset) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "buffer %zu of the state has %" PRIu64 " bytes, too few for offset %" PRIu64
         " and length %" PRIu64 "; check both",
         buffer, parts[buffer], offset, size_bytes);
  }
  Lock lock(mutex_);
  Turn turn(runs_, lock);
  turn.drain_until([&] { return !runs_.has_begun(state); });
  require_open(&model);
  if (size_bytes == 0) return;
  Queue& queue = machine_->device->compute();
  const Unlocked unlocked(lock);
  try {
    if (to) {
      queue.read(*state.buffers[buffer], offset, size_bytes, to);
    } else {
      queue.write(*state.buffers[buffer], offset, size_bytes, from);
    }
    queue.finish();
  } catch (...) {
    queue.settle();
    throw;
  }
}

}  // namespace flashmem
