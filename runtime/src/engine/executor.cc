#include "engine/executor.h"

#include <cinttypes>

namespace flashmem {
namespace {

// What OpenCL assures a kernel, in 32-bit parameters.
constexpr size_t kUsualParameters = 256;
constexpr size_t kFirstFlush = 15;
// How often a run that waits for a kernel looks for pages to read meanwhile.
constexpr std::chrono::milliseconds kBuildPollPeriod{5};

// Has a queue time its commands for a scope.
class Timing {
 public:
  explicit Timing(Queue& queue) : queue_(queue) { queue.start_timing(); }
  Timing(const Timing&) = delete;
  Timing& operator=(const Timing&) = delete;
  ~Timing() { queue_.stop_timing(); }

 private:
  Queue& queue_;
};

size_t visits_before(const Entry& entry, size_t launch) {
  const auto is_before = [&](const Visit& visit) { return visit.first_launch < launch; };
  return std::partition_point(entry.visits.begin(), entry.visits.end(), is_before) -
         entry.visits.begin();
}

int32_t as_constant(int64_t term) {
  if (term < INT32_MIN || term > INT32_MAX) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "with these inputs a kernel is given %" PRId64
         ", which does not fit 32 bits; give smaller sizes or values",
         term);
  }
  return static_cast<int32_t>(term);
}

}  // namespace

Executor::Executor(Device& device, Pager& pager, Streamer& streamer, Scheduler& scheduler,
                   std::condition_variable& progress, Window window)
    : device_(device),
      queue_(device.compute()),
      pager_(pager),
      streamer_(streamer),
      scheduler_(scheduler),
      progress_(progress),
      window_(window) {
  dispatch_.bindings.reserve(kUsualParameters);
  dispatch_.constants.reserve(kUsualParameters);
}

bool Executor::advance(Lock& lock, Run& run) {
  std::optional<Timing> launch_timing, upload_timing;
  if (run.trace) {
    launch_timing.emplace(queue_);
    upload_timing.emplace(device_.transfer());
  }
  Cursor cursor{run, *run.model, *run.entry, run.values()};
  rows_.used_bytes = 0;
  bool finished = false;
  try {
    streamer_.set_trace(lock, run.trace.get());
    finished = walk(lock, cursor);
  } catch (...) {
    leave(lock, cursor, false);
    throw;
  }
  leave(lock, cursor, true);
  if (run.trace) run.trace->resolve();
  if (finished) {
    streamer_.complete_staging();
    pager_.note_resident(cursor.model);
    warm_successor(cursor, true);
  }
  return finished;
}

void Executor::leave(Lock& lock, const Cursor& cursor, bool drained) {
  if (!drained) {
    const Unlocked unlocked(lock);
    queue_.settle();
  }
  streamer_.expect_nothing(lock);
  pager_.unpin_all(cursor.model);
  streamer_.set_trace(lock, nullptr);
}

bool Executor::walk(Lock& lock, Cursor& cursor) {
  Run& run = cursor.run;
  begin_stretch(cursor, 0);
  if (!std::exchange(run.inputs_copied, true)) {
    cursor.values.start(run.options);
    copy_in(lock, run, queue_, streamer_);
  }
  while (run.next_step < cursor.entry.step_count()) {
    if (!take_step(lock, cursor)) {
      const Unlocked unlocked(lock);
      queue_.finish();
      return false;
    }
  }
  copy_out(lock, run, queue_, streamer_);
  return true;
}

bool Executor::take_step(Lock& lock, Cursor& cursor) {
  Run& run = cursor.run;
  const Step step = cursor.entry.step(run.next_step);
  switch (step.kind) {
    case StepKind::kLaunches:
      while (run.next_launch < step.first_launch + step.count) {
        if (!may_continue(lock, cursor) || !await_kernels(lock, cursor, 1) ||
            !await_arrivals(lock, cursor))
          return false;
        launch(lock, cursor);
      }
      break;
    case StepKind::kLookUp:
      look_up(lock, run, cursor.entry.lookups[step.subject], queue_, streamer_, rows_);
      break;
    case StepKind::kReadBack:
      read_back_or_put_off(lock, cursor);
      break;
    case StepKind::kChoose:
      run.next_launch = step.first_launch;
      if (!await_kernels(lock, cursor, step.count) || !choose(lock, cursor, step)) return false;
      break;
    case StepKind::kAssign:
      cursor.values.assign(step.subject, cursor.values.term(step.term));
      break;
    case StepKind::kJump:
      return jump(lock, cursor, step);
    case StepKind::kRequire:
      if (cursor.values.term(step.term) == 0) {
        fail(FLASHMEM_INVALID_ARGUMENT, "%s", cursor.entry.messages[step.subject].c_str());
      }
      break;
  }
  ++run.next_step;
  return true;
}

void Executor::read_back(Lock& lock, Cursor& cursor, const Step& step) {
  int32_t* values = cursor.model.read_back.data();
  const Unlocked unlocked(lock);
  queue_.read(cursor.run.memory(), step.arena_offset, step.count * sizeof(int32_t), values);
  queue_.finish();
  cursor.queued_launches = cursor.queued_flops = 0;
  cursor.values.assign(step.subject, values, step.count);
}

bool Executor::jump(Lock& lock, Cursor& cursor, const Step& step) {
  Run& run = cursor.run;
  const bool is_taken = cursor.values.term(step.term) == 0;
  const bool is_backward = is_taken && step.subject <= run.next_step;
  run.next_step = is_taken ? step.subject : run.next_step + 1;
  run.next_launch = cursor.entry.step(run.next_step).first_launch;
  if (is_backward) {
    // A loop without launches would never let go of the mutex, which stopping it needs.
    if (!std::exchange(cursor.has_launched, false)) {
      const Unlocked unlocked(lock);
      std::this_thread::yield();
    }
    if (!may_continue(lock, cursor)) return false;
  }
  begin_stretch(cursor, visits_before(cursor.entry, run.next_launch));
  return true;
}

void Executor::begin_stretch(Cursor& cursor, size_t first_visit) {
  const Entry& entry = cursor.entry;
  const uint32_t horizon = entry.step(cursor.run.next_step).horizon;
  if (cursor.model.resident) {
    const size_t all = entry.visits.size();
    cursor.stretch = {all, all, all, horizon == Step::kNoJump, true};
    return;
  }
  const auto has_left = [&](uint32_t visit) {
    return entry.visits[visit].last_launch < cursor.run.next_launch;
  };
  const size_t departed =
      std::partition_point(entry.departures.begin(), entry.departures.end(), has_left) -
      entry.departures.begin();
  cursor.stretch = {first_visit, visits_before(entry, horizon), departed, horizon == Step::kNoJump};
  for (Model::ClassUse& use : cursor.model.classes) use.next_visit = first_visit;
  acquire_ahead(cursor);
}

bool Executor::may_continue(Lock& lock, Cursor& cursor) {
  cursor.run.poll(lock);
  return cursor.run.stop == FLASHMEM_OK && !scheduler_.must_yield(cursor.run);
}

// Each class takes its visits strictly in order, so a page that is read ahead never holds the slot
// that an earlier launch needs, and the package's minimum of slots always makes progress.
// A page that has to be read also waits for its gate: the launch before that must have been queued,
// and the upload follows that launch on the device.
void Executor::acquire_ahead(Cursor& cursor, uint64_t last_launch) {
  if (cursor.stretch.all_acquired) return;
  Model& model = cursor.model;
  const std::vector<Visit>& visits = cursor.entry.visits;
  const size_t next_launch = cursor.run.next_launch;
  cursor.stretch.all_acquired = true;
  cursor.stretch.next_gate = 0;
  size_t first_waiting = visits.size();
  for (size_t slot_class = 0; slot_class < model.classes.size(); ++slot_class) {
    for (size_t& next = model.classes[slot_class].next_visit; next < cursor.stretch.end_visit;
         ++next) {
      const Visit& visit = visits[next];
      if (model.package.program.pages[visit.page].slot_class != slot_class ||
          visit.last_launch < next_launch) {
        continue;
      }
      const size_t gate = model.slots[visit.page] ? 0 : visit.gate;
      if (gate > next_launch &&
          (cursor.stretch.next_gate == 0 || gate < cursor.stretch.next_gate)) {
        cursor.stretch.next_gate = gate;
      }
      Slot* slot =
          gate > next_launch ? nullptr : pager_.acquire(model, visit.page, visit.first_launch);
      if (!slot) {
        cursor.stretch.all_acquired = false;
        first_waiting = std::min(first_waiting, next);
        break;
      }
      // No reader has seen the slot yet, since this thread has held the mutex.
      if (gate != 0 && last_launch != 0) slot->released = last_launch;
    }
  }
  if (first_waiting < visits.size()) read_early(cursor, visits[first_waiting]);
}

// With no spare slot, the flash would rest from a page's last read until its launch is queued. The
// staging is left to the experts, if any are still to be chosen.
void Executor::read_early(Cursor& cursor, const Visit& visit) {
  Model& model = cursor.model;
  const uint32_t slot_class = model.package.program.pages[visit.page].slot_class;
  if (visit.gate <= cursor.run.next_launch &&
      !cursor.entry.step(cursor.run.next_step).precedes_choice &&
      model.allotment.slots(slot_class) == model.package.needs.classes[slot_class].min_slots) {
    streamer_.expect(model, visit.page);
  }
}

// Not before the last stretch: until then, the free room and idle slots may still be this run's.
void Executor::warm_successor(Cursor& cursor, bool slots_freed) {
  if (!cursor.stretch.is_last || !cursor.stretch.all_acquired) return;
  if (cursor.entry.step(cursor.run.next_step).precedes_choice) return;
  const auto [model, entry] = scheduler_.successor(cursor.run);
  if (!model || (model == cursor.warmed && !slots_freed)) return;
  if (std::exchange(cursor.warmed, model) != model) {
    cursor.can_warm = pager_.plan_ahead(*model, cursor.run.arena->size_bytes());
  }
  if (cursor.can_warm) pager_.warm(*model, model->package.program.entries[entry]);
}

// For the kernels of the next `count` launches.
bool Executor::await_kernels(Lock& lock, Cursor& cursor, size_t count) {
  std::shared_ptr<Build>& build = cursor.model.build;
  if (!build) return true;
  for (size_t next = cursor.run.next_launch; next < cursor.run.next_launch + count;) {
    if (!may_continue(lock, cursor)) return false;
    acquire_ahead(cursor);
    const Unlocked unlocked(lock);
    queue_.flush();
    if (build->await(cursor.entry.launches[next].kernel, kBuildPollPeriod)) ++next;
  }
  if (build->has_succeeded()) build.reset();
  return true;
}

// Waits until every page that the next launch begins to visit has all its uploads queued.
bool Executor::await_arrivals(Lock& lock, Cursor& cursor) {
  Run& run = cursor.run;
  const Model& model = cursor.model;
  const std::vector<Visit>& visits = cursor.entry.visits;
  for (size_t& next = cursor.stretch.next_arrival;
       next < visits.size() && visits[next].first_launch <= run.next_launch; ++next) {
    const Visit& visit = visits[next];
    if (visit.last_launch < run.next_launch) continue;  // Over before this turn began.
    const Model::ClassUse& use = model.classes[model.package.program.pages[visit.page].slot_class];
    const auto arrived = [&] {
      return use.next_visit > next && !model.slots[visit.page]->loading();
    };
    if (!arrived() && !stall(lock, cursor, arrived)) return false;
    const Slot& slot = *model.slots[visit.page];
    if (slot.error) std::rethrow_exception(slot.error);
    cursor.uploads = std::max(cursor.uploads, slot.ready);
  }
  return true;
}

void Executor::bind_arguments(const Cursor& cursor, const Launch& launch) {
  const Entry& entry = cursor.entry;
  dispatch_.bindings.clear();
  dispatch_.constants.clear();
  for (uint32_t i = 0; i < launch.argument_count; ++i) {
    const auto bind = [&](const Memory& memory) { dispatch_.bindings.push_back({i, &memory}); };
    const auto pass = [&](int64_t value) {
      dispatch_.constants.push_back({i, as_constant(value)});
    };
    const auto [kind, value] = entry.arguments[launch.first_argument + i];
    switch (kind) {
      case ArgumentKind::kScalar:
        pass(value);
        break;
      case ArgumentKind::kTerm:
        pass(cursor.values.term(value));
        break;
      case ArgumentKind::kInputScalar:
        pass(read_integer(entry.inputs[value], cursor.run.options.inputs[value], 0));
        break;
      case ArgumentKind::kArena:
        bind(cursor.run.memory());
        break;
      case ArgumentKind::kView:
        bind(*cursor.run.arena->views[value - 1]);
        break;
      case ArgumentKind::kState:
        bind(*cursor.run.state->buffers[value]);
        break;
      case ArgumentKind::kPage:
        bind(*cursor.model.slots[entry.visits[value].page]->memory);
        break;
      case ArgumentKind::kChosen:
        bind(*cursor.lanes[value]->slab->memory);
        break;
      case ArgumentKind::kScratch:
        bind(*cursor.run.arena->scratch[value]);
        break;
    }
  }
}

uint64_t Executor::launch(Lock& lock, Cursor& cursor, bool must_signal) {
  Run& run = cursor.run;
  const Entry& entry = cursor.entry;
  const size_t number = run.next_launch;
  const Launch& launch = entry.launches[number];
  const auto departure = [&](size_t i) -> const Visit& {
    return entry.visits[entry.departures[i]];
  };

  dispatch_.function = cursor.model.functions[launch.kernel].get();
  dispatch_.group_size = cursor.model.package.program.kernels[launch.kernel].group_size;
  uint64_t groups = launch.groups, flops = launch.flops;
  if (!entry.live.empty() && entry.live[number].groups != Live::kFixed) {
    const Live& live = entry.live[number];
    groups = std::clamp<int64_t>(cursor.values.term(live.groups), 1, launch.groups);
    flops = std::max<int64_t>(cursor.values.term(live.flops), 0);
  }
  const uint64_t bound = cursor.model.package.program.launch_flops;
  const uint64_t parts =
      bound == 0 || flops <= bound ? 1 : std::min((flops - 1) / bound + 1, groups);

  size_t& first = cursor.stretch.next_departure;
  size_t end = first;
  bool frees_slot = false;
  for (; end < entry.departures.size() && departure(end).last_launch == number; ++end) {
    frees_slot |= !cursor.model.slots[departure(end).page]->kept;
  }
  const bool admits_pages = frees_slot || cursor.stretch.next_gate == number + 1;
  const uint64_t most_launches =
      cursor.model.resident && run.options.state ? window_.stepping_launches : window_.launches;
  const bool is_final = cursor.stretch.is_last && number + 1 == entry.launches.size();
  const auto await_window = [&](uint64_t latest) {
    queue_.wait(most_launches == 1 ? latest : cursor.checkpoint);
    cursor.checkpoint = latest;
    cursor.queued_launches = cursor.queued_flops = 0;
  };

  uint64_t done = 0;
  bool is_checkpoint = false;
  {
    const Unlocked unlocked(lock);
    bind_arguments(cursor, launch);
    for (uint64_t part = 0, first_done = 0; part < parts; ++part) {
      if (is_checkpoint) await_window(done);
      const bool is_last = part + 1 == parts;
      // The window is two halves: the device works on one while this thread queues the other.
      cursor.queued_launches += 1;
      cursor.queued_flops += std::min(flops / parts, window_.flops);
      is_checkpoint = !(is_final && is_last) && (cursor.queued_launches >= most_launches / 2 ||
                                                 cursor.queued_flops >= window_.flops / 2);
      const bool is_awaited = is_checkpoint || (is_last && (admits_pages || must_signal));
      dispatch_.first_group = groups * part / parts;
      dispatch_.groups = groups * (part + 1) / parts - dispatch_.first_group;
      done = queue_.dispatch(dispatch_, cursor.uploads, is_awaited || run.trace);
      if (part == 0) first_done = done;
      if (run.trace && is_last)
        run.trace->add(FLASHMEM_SPAN_LAUNCH, number, 0, queue_, first_done, done);
      if (cursor.launches++ == cursor.next_flush || is_awaited || !is_last) {
        queue_.flush();
        // The first flushes come sooner, since the device has nothing else to do.
        cursor.next_flush =
            cursor.launches - 1 +
            std::min(kFirstFlush + 4 * cursor.launches, device_.launches_per_flush());
      }
    }
  }
  ++run.next_launch;
  cursor.has_launched = true;

  for (; first < end; ++first) {
    Slot& slot = *cursor.model.slots[departure(first).page];
    if (!slot.kept) slot.released = done;
    pager_.unpin(slot);
  }
  if (admits_pages) acquire_ahead(cursor, done);
  warm_successor(cursor, frees_slot);

  if (is_checkpoint) {
    const Unlocked unlocked(lock);
    await_window(done);
  }
  return done;
}

}  // namespace flashmem
