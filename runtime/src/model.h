// The records that an engine keeps of its slots, models and requests.
//
// "The turn" is the right to use the compute queue and to rearrange memory; one thread has it at a
// time (see engine.h). A field marked "turn" is written with both the turn and the engine's mutex.
#pragma once

#include <exception>
#include <memory>
#include <optional>

#include "kernels.h"
#include "layout.h"
#include "trace.h"

namespace flashmem {

struct Model;

// A buffer or image that holds one page. A kept slot has its page's size and never holds another; a
// streaming slot has its class's capacity.
struct Slot {
  static constexpr uint32_t kNoClass = UINT32_MAX;

  Slot(Ledger& ledger, const Shape& slot_shape, bool is_kept)
      : charge(ledger, slot_cost(slot_shape.size_bytes)), shape(slot_shape), kept(is_kept) {}
  bool loading() const { return queued || readers != 0; }

  const Charge charge;
  const Shape shape;
  const bool kept;

  // Turn. The page changes only while the slot is not loading.
  bool warm = false;  // Read ahead for a run that has not begun.
  Model* model = nullptr;
  uint32_t page = 0;
  uint32_t slot_class = kNoClass;  // Of the running model, if it streams through this slot.
  uint32_t pins = 0;               // Visits of the running request that hold it.
  uint64_t last_used = 0;

  // Guarded by the engine's mutex.
  bool queued = false;  // Some chunks have no reader yet.
  bool cancelled = false;
  uint32_t readers = 0;
  uint32_t next_chunk = 0;
  uint64_t needed_at = 0;
  Slot* next_queued = nullptr;
  std::exception_ptr error;

  // These belong to the readers while the slot is loading, and otherwise to the turn.
  std::mutex creation;  // Among readers, guards `memory`.
  SlotMemory memory;
  Event released;  // The last launch that used the previous page. Among readers: upload mutex.
  Event ready;     // The last upload, until a launch has waited for it. Likewise.
};
static_assert(sizeof(Slot) + 48 <= kSlotRecordBytes, "a list node and malloc add up to 48 bytes");

struct Arena {
  Charge charge;
  Memory memory;
  std::vector<Shape> scratch_shapes;
  std::vector<Memory> scratch;
  uint64_t size_bytes() const { return charge.size_bytes(); }
};

struct Model {
  Model(std::string_view program_bytes, const Header& header, std::unique_ptr<Source> from)
      : package(program_bytes, header, from->name()),
        source(std::move(from)),
        layout(package),
        slots(package.program.pages.size()),
        kept_slots(slots.size()),
        classes(package.classes.size()) {
    size_t most_guards = 0;
    for (const Entry& entry : package.program.entries) {
      most_guards = std::max(most_guards, entry.guards.size());
    }
    guard_values.resize(most_guards);
  }

  struct ClassUse {
    uint64_t slots = 0;     // Streaming slots that exist for it.
    size_t next_visit = 0;  // Its visits before this one have slots.
  };

  const Package package;

  // Set by the load, and freed by the close.
  Charge charge;
  std::unique_ptr<Source> source;
  Kernels kernels;
  Memory state;
  uint64_t comfortable_bytes = 0;  // Staging and slots beyond which streaming gains nothing.

  // Turn.
  Layout layout;
  std::vector<Slot*> slots;  // By page: where it is, or is arriving.
  std::vector<std::unique_ptr<Slot>> kept_slots;
  std::vector<ClassUse> classes;
  std::vector<int32_t> guard_values;
  uint64_t kept_bytes = 0;
  uint64_t last_used = 0;
  size_t last_entry = 0;
  int64_t priority = 0;   // Of its latest run.
  bool expected = false;  // It has a request queued, or is in the running model's pipeline.

  // Guarded by the engine's mutex.
  bool closed = false;
  uint64_t unreported_bytes = 0;  // Read since its last run ended.
  flashmem_model_stats stats{};
};

// One run: a cursor into an entry's launches. The caller owns it. Guarded by the engine's mutex,
// except that `model`, `run` and `entry` do not change while it is queued.
struct Request {
  Model* model = nullptr;
  const Entry* entry = nullptr;
  flashmem_run_options run{};
  bool on_worker = false;
  std::unique_ptr<Trace> trace;

  Request* next_queued = nullptr;
  bool queued = false;
  flashmem_status stop = FLASHMEM_OK;  // Why it must stop, once it must.
  std::exception_ptr error;
  bool closes_engine = false;  // Asked for by its `interrupted` callback, and done after the run.
  bool closes_models = false;

  std::optional<Arena> arena;  // Held from its first turn to its end.
  bool inputs_copied = false;
  size_t next_launch = 0;
  uint64_t ready_output_bytes = 0;

  Clock::time_point submitted, began, polled;
  double stall_ms = 0;
  double wait_ms = 0;
  uint32_t wait_reason = FLASHMEM_WAIT_NONE;
  uint32_t preemptions = 0;

  // Asks the caller, at most once a period, whether to cancel.
  void poll(Lock& lock) {
    if (on_worker || !run.interrupted || stop || Clock::now() - polled < kPollPeriod) return;
    bool interrupted = false;
    {
      const Unlocked unlocked(lock);
      interrupted = run.interrupted(run.user) != 0;
    }
    polled = Clock::now();
    if (interrupted) stop = FLASHMEM_CANCELLED;
  }
};

}  // namespace flashmem
