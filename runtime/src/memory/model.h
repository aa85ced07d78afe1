// The records that an engine keeps of its slots, arenas and models.
//
// "The turn" is the right to use the compute queue and to rearrange memory; one thread has it at a
// time (see engine/run_queue.h). A field marked "turn" is written with both the turn and the
// engine's mutex.
#pragma once

#include <exception>
#include <list>
#include <memory>

#include "device/device.h"
#include "memory/allotment.h"
#include "memory/ledger.h"
#include "package/package.h"

namespace flashmem {

struct Model;

// Whether a slab is a whole set, in order.
enum class Whole : uint8_t { kNo, kArriving, kArrived };

// A buffer or image that holds one page. A kept slot has a class of its own, of its page's size,
// and never holds another page.
struct Slot {
  static constexpr uint32_t kNoClass = UINT32_MAX;

  Slot(Ledger& ledger, const SlotClass& own_class, uint64_t cost_bytes, bool is_kept)
      : charge(ledger, cost_bytes), slot_class(own_class), kept(is_kept) {}
  uint64_t offset_bytes() const { return slab_place * slot_class.size_bytes; }
  bool loading() const { return queued || readers != 0; }

  const Charge charge;
  const SlotClass slot_class;
  const bool kept;
  // A slab is `slab_slots` slots in one buffer or image, which the first of them, `slab`, owns.
  uint16_t slab_slots = 1;
  uint16_t slab_place = 0;

  // Turn. The page changes only while the slot is not loading.
  bool warm = false;         // Read ahead for a run that has not begun.
  Whole whole = Whole::kNo;  // Of a slab's first slot.
  uint32_t page = 0;
  Model* model = nullptr;
  Slot* slab = this;
  uint32_t serves = kNoClass;  // The running model's class that streams through this slot.
  uint32_t pins = 0;           // Visits of the running run that hold it.
  uint64_t last_used = 0;

  // Guarded by the engine's mutex.
  bool queued = false;  // Some chunks have no reader yet.
  bool cancelled = false;
  uint16_t readers = 0;
  uint32_t next_chunk = 0;
  uint64_t needed_at = 0;
  Slot* next_queued = nullptr;
  std::exception_ptr error;
  uint64_t released = 0;  // The compute queue is done with the previous page at this value.
  uint64_t ready = 0;     // The transfer queue has made the uploads so far at this value.

  // This belongs to the readers while the slot is loading, and otherwise to the turn.
  std::unique_ptr<Memory> memory;
};
static_assert(sizeof(Slot) + kMemoryRecordBytes + 40 <= kSlotRecordBytes,
              "a list node's links and malloc add 40 bytes");

// What a run holds from its first turn to its end.
struct Arena {
  Charge charge;
  uint64_t buffer_bytes;
  std::unique_ptr<Memory> memory;
  std::vector<SlotClass> scratch_classes;
  std::vector<std::unique_ptr<Memory>> scratch;
  std::vector<int64_t> values;                                // Its variables and terms.
  std::array<std::unique_ptr<Memory>, kViewFormats> views{};  // As the package has them.

  uint64_t size_bytes() const { return charge.size_bytes(); }
  bool suits(const Package& package) const {
    for (size_t i = 0; i < kViewFormats; ++i) {
      if (package.views[i] && !views[i]) return false;
    }
    return buffer_bytes >= package.buffer_bytes && values.size() >= package.value_count &&
           scratch_classes == package.program.scratch;
  }
};

// What a model's runs keep between them. Turn.
struct State {
  std::vector<std::unique_ptr<Memory>> buffers;  // By part, or none.
  bool released = false;                         // From inside a run, so it is freed after that.
};

// A model's kernels, while some may have yet to be compiled. Safe from any thread.
class Build : public Resource {
 public:
  // False if the kernel's function is not there in time. Throws the build's failure.
  virtual bool await(size_t kernel, Clock::duration most) = 0;
  // Blocks until the build has ended, well or badly, and holds none of the budget.
  virtual void settle() noexcept = 0;
  virtual bool has_succeeded() = 0;
};

struct Model {
  Model(std::string_view program_bytes, const Header& header, const char* name,
        const Footprint& footprint)
      : package(program_bytes, header, name, &footprint),
        allotment(package.program, package.needs, package.program.plan),
        slots(package.program.pages.size()),
        kept_slots(package.program.first_chosen()),
        classes(package.needs.classes.size()),
        read_back(package.read_back_count),
        heat(package.program.chosen_pages()) {
    cache_slots.reserve(heat.size());
  }

  struct ClassUse {
    uint64_t slots = 0;     // Streaming slots that exist for it, or those of the cache.
    size_t next_visit = 0;  // Its visits before this one have slots.
  };

  // How many states hold memory.
  size_t state_count() const { return states.size() + (own_state.buffers.empty() ? 0 : 1); }
  // What the budget is charged with that many states, and that much of the caller's memory.
  uint64_t fixed_bytes(size_t with_states, uint64_t with_caller_bytes) const {
    const uint64_t reserved_bytes = package.program.reserved_bytes;
    return package.fixed_bytes() +
           (std::max<size_t>(with_states, 1) - 1) * package.further_state_bytes() +
           (std::max(with_caller_bytes, reserved_bytes) - reserved_bytes);
  }

  const Package package;

  // Set by the load, and freed by the close.
  Charge charge;
  std::unique_ptr<Source> source;
  std::vector<std::unique_ptr<Function>> functions;  // By kernel.
  uint64_t comfortable_bytes = 0;  // Staging and slots beyond which streaming gains nothing.

  // Turn.
  std::shared_ptr<Build> build;  // Null once every function is known to be there.
  Allotment allotment;
  std::vector<Slot*> slots;  // By page: where it is, or is arriving.
  std::vector<std::unique_ptr<Slot>> kept_slots;
  std::vector<ClassUse> classes;
  std::vector<int32_t> read_back;  // Receives guards too.
  // While the model's own state is all zeros, its buffers may go to a state that a caller makes.
  State own_state;
  std::list<State> states;
  std::vector<std::unique_ptr<Slot>> cache_slots;
  uint64_t kept_bytes = 0;
  uint64_t cached_bytes = 0;
  size_t whole_sets = 0;
  bool resident = false;  // Every visited page is kept and has arrived, so a run can ignore visits.
  uint64_t last_used = 0;
  size_t last_entry = 0;
  bool repeats = false;   // Its latest run has the same entry as the one before.
  int64_t priority = 0;   // Of its latest run.
  bool expected = false;  // It has a run queued, or is in the running model's pipeline.

  // Guarded by the engine's mutex.
  std::vector<float> heat;  // By chosen page: a count of its uses that decays.
  bool closed = false;
  bool own_state_used = false;    // A run has been queued on it since it was zeroed.
  uint64_t caller_bytes = 0;      // See flashmem_model_charge.
  uint64_t unreported_bytes = 0;  // Read since its last run ended.
  flashmem_read_route read_route = FLASHMEM_READ_ROUTE_NONE;
  flashmem_slot_route slot_route = FLASHMEM_SLOT_ROUTE_NONE;
  flashmem_model_stats stats{};
};

}  // namespace flashmem
