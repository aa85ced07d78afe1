#include "executor.h"

#include "transfers.h"

namespace flashmem {
namespace {

constexpr size_t kMaxWaitList = 32;
// Some drivers start nothing until a flush.
constexpr size_t kLaunchesPerFlush = 16;
// Pages that come from the page cache arrive sooner, and other work would only hold them up.
constexpr std::chrono::microseconds kLongStall(500);

}  // namespace

Executor::Executor(const Device& device, Pool& pool, Streamer& streamer, Scheduler& scheduler,
                   std::condition_variable& progress, Window window)
    : device_(device),
      pool_(pool),
      streamer_(streamer),
      scheduler_(scheduler),
      progress_(progress),
      window_(window),
      plain_queue_(device.make_queue(false)) {
  uploads_.reserve(kMaxWaitList);
}

void Executor::clear_state(const Model& model) const {
  if (!model.state) return;
  plain_queue_.zero(model.state, model.package.program.state_bytes);
  plain_queue_.finish();
}

bool Executor::advance(Lock& lock, Request& request) {
  if (request.trace && !profiling_queue_) profiling_queue_ = device_.make_queue(true);
  Cursor cursor{request, *request.model, *request.entry,
                request.trace ? profiling_queue_ : plain_queue_};
  bool finished = false;
  try {
    streamer_.set_trace(lock, request.trace.get());
    finished = walk(lock, cursor);
  } catch (...) {
    leave(lock, cursor, false);
    throw;
  }
  leave(lock, cursor, true);
  if (request.trace) request.trace->resolve();
  if (finished) {
    streamer_.complete_staging();
    warm_successor(cursor, true);
  }
  return finished;
}

void Executor::leave(Lock& lock, const Cursor& cursor, bool drained) {
  if (!drained) {
    const Unlocked unlocked(lock);
    cursor.queue.settle();
  }
  for (const Event& upload : uploads_) upload.settle();  // No launch waited for these.
  uploads_.clear();
  pool_.unpin_all(cursor.model);
  streamer_.set_trace(lock, nullptr);
}

bool Executor::walk(Lock& lock, Cursor& cursor) {
  Request& request = cursor.request;
  for (Model::ClassUse& use : cursor.model.classes) use.next_visit = 0;
  acquire_ahead(cursor);
  if (!request.inputs_copied) copy_in(lock, request, cursor.queue, streamer_);
  request.inputs_copied = true;
  while (request.next_launch < cursor.entry.launches.size()) {
    if (!may_continue(lock, cursor) || !await_arrivals(lock, cursor)) {
      const Unlocked unlocked(lock);
      cursor.queue.finish();
      return false;
    }
    launch(lock, cursor);
  }
  copy_out(lock, request, cursor.queue, streamer_);
  return true;
}

bool Executor::may_continue(Lock& lock, Cursor& cursor) {
  cursor.request.poll(lock);
  return cursor.request.stop == FLASHMEM_OK && !scheduler_.must_yield(cursor.request);
}

// Each class takes its visits strictly in order, so a page that is read ahead never holds the slot
// that an earlier launch needs, and the package's minimum of slots always makes progress.
// A page that has to be read also waits for its gate: the launch before that must have been queued,
// and the upload follows that launch on the device.
void Executor::acquire_ahead(Cursor& cursor, const Event& last_launch) {
  if (cursor.all_acquired) return;
  Model& model = cursor.model;
  const std::vector<Visit>& visits = cursor.entry.visits;
  const size_t next_launch = cursor.request.next_launch;
  cursor.all_acquired = true;
  cursor.next_gate = 0;
  for (size_t slot_class = 0; slot_class < model.classes.size(); ++slot_class) {
    for (size_t& next = model.classes[slot_class].next_visit; next < visits.size(); ++next) {
      const Visit& visit = visits[next];
      if (model.package.program.pages[visit.page].slot_class != slot_class ||
          visit.last_launch < next_launch) {
        continue;
      }
      const size_t gate = model.slots[visit.page] ? 0 : visit.gate;
      if (gate > next_launch && (cursor.next_gate == 0 || gate < cursor.next_gate)) {
        cursor.next_gate = gate;
      }
      Slot* slot =
          gate > next_launch ? nullptr : pool_.acquire(model, visit.page, visit.first_launch);
      if (!slot) {
        cursor.all_acquired = false;
        break;
      }
      // No reader has seen the slot yet, since this thread has held the mutex.
      if (gate != 0 && last_launch) slot->released = last_launch.share();
    }
  }
}

void Executor::warm_successor(Cursor& cursor, bool slots_freed) {
  if (!cursor.all_acquired) return;
  const auto [model, entry] = scheduler_.successor(cursor.request);
  if (!model || (model == cursor.warmed && !slots_freed)) return;
  if (std::exchange(cursor.warmed, model) != model) {
    cursor.can_warm = pool_.plan_ahead(*model, cursor.request.arena->size_bytes());
  }
  if (cursor.can_warm) pool_.warm(*model, model->package.program.entries[entry]);
}

// Waits until every page that the next launch begins to visit has all its uploads queued.
bool Executor::await_arrivals(Lock& lock, Cursor& cursor) {
  Request& request = cursor.request;
  const Model& model = cursor.model;
  const std::vector<Visit>& visits = cursor.entry.visits;
  for (size_t& next = cursor.next_arrival;
       next < visits.size() && visits[next].first_launch <= request.next_launch; ++next) {
    const Visit& visit = visits[next];
    if (visit.last_launch < request.next_launch) continue;  // Over before this turn began.
    const Model::ClassUse& use = model.classes[model.package.program.pages[visit.page].slot_class];
    const auto arrived = [&] {
      return use.next_visit > next && !model.slots[visit.page]->loading();
    };
    if (!arrived()) {
      const Clock::time_point start = Clock::now();
      {
        const Unlocked unlocked(lock);
        cursor.queue.flush();
      }
      for (;;) {
        if (!may_continue(lock, cursor)) return false;
        acquire_ahead(cursor);
        if (arrived()) break;
        if (!has_unready_outputs(request)) {
          progress_.wait_for(lock, kPollPeriod);
        } else if (progress_.wait_until(lock, start + kLongStall) == std::cv_status::timeout) {
          make_outputs_ready(lock, request);
        }
      }
      request.stall_ms += ms_since(start);
      if (request.trace) request.trace->add(FLASHMEM_SPAN_STALL, 0, request.next_launch, 0, start);
    }
    Slot& slot = *model.slots[visit.page];
    if (slot.error) std::rethrow_exception(slot.error);
    if (!slot.ready) continue;
    if (uploads_.size() < kMaxWaitList) {
      uploads_.push_back(std::move(slot.ready));
    } else {
      const Unlocked unlocked(lock);
      slot.ready.wait();
    }
  }
  return true;
}

void Executor::bind_arguments(const Cursor& cursor, const Launch& launch) const {
  const Function& function = cursor.model.kernels.functions[launch.kernel];
  for (uint32_t i = 0; i < launch.argument_count; ++i) {
    const auto [kind, value] = cursor.entry.arguments[launch.first_argument + i];
    switch (kind) {
      case ArgumentKind::kScalar:
        function.set(i, static_cast<int32_t>(value));
        break;
      case ArgumentKind::kArena:
        function.set(i, cursor.request.arena->memory);
        break;
      case ArgumentKind::kState:
        function.set(i, cursor.model.state);
        break;
      case ArgumentKind::kPage:
        function.set(i, cursor.model.slots[cursor.entry.visits[value].page]->memory.get());
        break;
      case ArgumentKind::kScratch:
        function.set(i, cursor.request.arena->scratch[value]);
        break;
      case ArgumentKind::kInputScalar:
        function.set(i, static_cast<int32_t>(read_integer(cursor.entry.inputs[value],
                                                          cursor.request.run.inputs[value], 0)));
        break;
    }
  }
}

void Executor::launch(Lock& lock, Cursor& cursor) {
  Request& request = cursor.request;
  const Entry& entry = cursor.entry;
  const size_t number = request.next_launch;
  const Launch& launch = entry.launches[number];
  const auto departure = [&](size_t i) -> const Visit& {
    return entry.visits[entry.departures[i]];
  };

  size_t& first = cursor.next_departure;
  while (first < entry.departures.size() && departure(first).last_launch < number) ++first;
  size_t end = first;
  bool frees_slot = false;
  for (; end < entry.departures.size() && departure(end).last_launch == number; ++end) {
    frees_slot |= !cursor.model.slots[departure(end).page]->kept;
  }
  const bool admits_pages = frees_slot || cursor.next_gate == number + 1;
  // The window is two halves: the device works on one while this thread queues the other.
  cursor.queued.launches += 1;
  cursor.queued.flops += std::min(launch.flops, window_.flops);
  const bool is_checkpoint = (cursor.queued.launches >= window_.launches / 2 ||
                              cursor.queued.flops >= window_.flops / 2) &&
                             number + 1 < entry.launches.size();

  Event done;
  {
    const Unlocked unlocked(lock);
    bind_arguments(cursor, launch);
    const Clock::time_point queued = request.trace ? Clock::now() : Clock::time_point();
    cursor.queue.launch(cursor.model.kernels.functions[launch.kernel], launch.groups,
                        cursor.model.package.program.kernels[launch.kernel].group_size, uploads_,
                        admits_pages || is_checkpoint || request.trace ? &done : nullptr);
    uploads_.clear();
    if (request.trace) request.trace->add(FLASHMEM_SPAN_LAUNCH, number, 0, queued, done);
    if (admits_pages || is_checkpoint || number % kLaunchesPerFlush == 0) cursor.queue.flush();
  }
  ++request.next_launch;

  for (; first < end; ++first) {
    Slot& slot = *cursor.model.slots[departure(first).page];
    if (!slot.kept) slot.released = done.share();
    pool_.unpin(slot);
  }
  if (admits_pages) acquire_ahead(cursor, done);
  warm_successor(cursor, frees_slot);

  if (is_checkpoint) {
    const Unlocked unlocked(lock);
    if (window_.launches == 1) done.wait();
    cursor.checkpoint.wait();
    cursor.checkpoint = std::move(done);
    cursor.queued = {};
  }
}

}  // namespace flashmem
