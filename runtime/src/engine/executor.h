// Walks a run's steps. Before each launch, the prefetch hook gives later visits their slots, and
// finds the uploads that the launch must wait for.
#pragma once

#include "engine/transfers.h"
#include "memory/pager.h"

namespace flashmem {

// The executor's view of the queue of runs. Called with the engine's mutex held.
class Scheduler {
 public:
  struct Successor {
    Model* model = nullptr;
    size_t entry = 0;
  };

  // True if the run must give up the turn.
  virtual bool must_yield(Run& running) = 0;
  // What is likely to run after it, if anything.
  virtual Successor successor(const Run& running) = 0;

 protected:
  ~Scheduler() = default;
};

// The most work that may be queued on the device, which is what an urgent run must wait out.
struct Window {
  uint64_t launches;
  uint64_t flops;
  // Instead of `launches`, for a resident run that names a state. A decoder's launches are so short
  // that an event and a wait among them would show in its speed.
  uint64_t stepping_launches;
};

// Everything here belongs to the thread that has the turn.
class Executor {
 public:
  Executor(Device& device, Pager& pager, Streamer& streamer, Scheduler& scheduler,
           std::condition_variable& progress, Window window);

  // Runs until the outputs are copied (true), or the run must yield or stop (false). Whether it
  // returns or throws, the compute queue is then empty and no slot is pinned.
  bool advance(Lock& lock, Run& run);

 private:
  // The position in a stretch: the steps from where a turn begins or a jump lands, to the next
  // jump.
  struct Stretch {
    size_t next_arrival = 0;    // Into the visits.
    size_t end_visit = 0;       // The first that lies beyond the jump.
    size_t next_departure = 0;  // Into the departures.
    bool is_last = false;       // No jump ends it, so nothing more will be read for this run.
    bool all_acquired = false;
    size_t next_gate = 0;  // The earliest that holds a visit back, or 0.
  };

  // The position in one run, for the length of one turn.
  struct Cursor {
    Run& run;
    Model& model;
    const Entry& entry;
    const Values values;
    Stretch stretch{};
    Model* warmed = nullptr;
    bool can_warm = false;
    uint64_t uploads = 0;          // The transfer queue's value that the next launch waits for.
    size_t launches = 0;           // In this turn.
    size_t next_flush = 0;         // After this one of them.
    bool has_launched = false;     // Since the last jump backwards.
    uint64_t queued_launches = 0;  // These two count from the last checkpoint.
    uint64_t queued_flops = 0;
    uint64_t checkpoint = 0;
    std::array<Slot*, kMaxLanes> lanes{};  // For the launches of a choice.
  };

  bool walk(Lock& lock, Cursor& cursor);
  // False if the run must yield or stop.
  bool take_step(Lock& lock, Cursor& cursor);
  void read_back(Lock& lock, Cursor& cursor, const Step& step);
  bool jump(Lock& lock, Cursor& cursor, const Step& step);
  // No visit before `first_visit` is still to end.
  void begin_stretch(Cursor& cursor, size_t first_visit);
  bool may_continue(Lock& lock, Cursor& cursor);
  // `last_launch` is the value of the launch just queued, if it signals.
  void acquire_ahead(Cursor& cursor, uint64_t last_launch = 0);
  void read_early(Cursor& cursor, const Visit& visit);
  void warm_successor(Cursor& cursor, bool slots_freed);
  bool await_kernels(Lock& lock, Cursor& cursor, size_t count);
  bool await_arrivals(Lock& lock, Cursor& cursor);
  // Waits until `is_ready()`, which may start reads. False if the run must yield or stop.
  template <typename Condition>
  bool stall(Lock& lock, Cursor& cursor, Condition is_ready);
  // Returns the launch's timeline value, which is 0 unless it signals.
  uint64_t launch(Lock& lock, Cursor& cursor, bool must_signal = false);
  void bind_arguments(const Cursor& cursor, const Launch& launch);
  void leave(Lock& lock, const Cursor& cursor, bool drained);

  // These are in choices.cc.
  bool choose(Lock& lock, Cursor& cursor, const Step& step);
  // Takes a read-back, unless it is for a choice that can do without. Starts that choice's reads.
  void read_back_or_put_off(Lock& lock, Cursor& cursor);
  static bool takes_whole(const Cursor& cursor, const Step& step);
  bool choose_among_whole(Lock& lock, Cursor& cursor, const Step& step);
  void begin_choice(Cursor& cursor, const Step& step);
  void request(Lock& lock, Cursor& cursor, const Step& step);
  // Fills the lanes with members that have arrived, and returns how many.
  uint32_t gather(Cursor& cursor, const Step& step);

  Device& device_;
  Queue& queue_;
  Pager& pager_;
  Streamer& streamer_;
  Scheduler& scheduler_;
  std::condition_variable& progress_;
  const Window window_;
  Dispatch dispatch_;  // Kept for the room in its lists.
  RowBuffer rows_;
};

template <typename Condition>
bool Executor::stall(Lock& lock, Cursor& cursor, Condition is_ready) {
  // Pages that come from the page cache arrive sooner, and other work would only hold them up.
  constexpr std::chrono::microseconds kLongStall(500);
  Run& run = cursor.run;
  const Clock::time_point start = Clock::now();
  {
    const Unlocked unlocked(lock);
    queue_.flush();
  }
  for (;;) {
    if (!may_continue(lock, cursor)) return false;
    acquire_ahead(cursor);
    if (is_ready()) break;
    if (!has_unready_outputs(run)) {
      progress_.wait_for(lock, kPollPeriod);
    } else if (progress_.wait_until(lock, start + kLongStall) == std::cv_status::timeout) {
      make_outputs_ready(lock, run);
    }
  }
  run.stall_ms += ms_since(start);
  if (run.trace) run.trace->add(FLASHMEM_SPAN_STALL, 0, run.next_launch, 0, start);
  return true;
}

}  // namespace flashmem
