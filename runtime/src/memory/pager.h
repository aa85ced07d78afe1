// The memory that an engine's models share: slots, staging and a spare arena. Decides what stays.
#pragma once

#include <list>
#include <optional>
#include <tuple>

#include "memory/expert_cache.h"

namespace flashmem {

using Models = std::vector<std::shared_ptr<Model>>;

// Methods are called with the engine's mutex held and, unless const, with the turn. Those that take
// the lock may free device memory, so the compute queue must be empty and no slot pinned.
class Pager {
 public:
  Pager(Device& device, Ledger& ledger, Streamer& streamer, const Models& models)
      : device_(device),
        ledger_(ledger),
        streamer_(streamer),
        models_(models),
        cache_(device, ledger, streamer) {}

  ExpertCache& cache() { return cache_; }
  // Orders a read for this launch of the running run among the others.
  uint64_t needed_at(uint32_t launch) const;

  // What would be free if the pager gave everything up.
  uint64_t room_bytes() const;

  // Plans the model's allotment, evicts until all of it fits, and provides `arena` if that is
  // empty. Afterwards acquire() cannot run out of budget. With `cancel_others`, reading serves only
  // it.
  void arrange(Lock& lock, Model& model, std::optional<Arena>& arena, bool cancel_others);
  // Takes back a finished run's arena.
  void recycle(std::optional<Arena>& arena);

  // Pins the page in a slot, and starts loading it if needed. Null if its class has no free slot.
  Slot* acquire(Model& model, uint32_t page, uint32_t first_launch);
  void unpin(Slot& slot);
  void unpin_all(Model& model);
  // After a run: marks the model as resident, if it is.
  void note_resident(Model& model);

  // Guesses the allotment of a model that runs next, when `returning_bytes` will have come back.
  // False if its pages cannot be read ahead now.
  bool plan_ahead(Model& model, uint64_t returning_bytes);
  // The same for a model that is still loading into an empty engine, which also needs staging.
  bool plan_first(Lock& lock, Model& model, uint64_t returning_bytes);
  // Starts loading an entry's first pages, up to its first jump, in free room and idle slots.
  // Frees nothing.
  void warm(Model& model, const Entry& entry);

  // Evicts until `size_bytes` are free, or nothing is left.
  void make_room(Lock& lock, uint64_t size_bytes);
  // Drops every page of one model.
  void forget(Lock& lock, Model& model);

 private:
  // Everything that an allotment depends on: the model, its room, and the models expected after it.
  using Situation = std::tuple<const Model*, uint64_t, uintptr_t>;

  uint64_t spare_bytes() const { return spare_ ? spare_->size_bytes() : 0; }
  // A digest of the other models that plan() makes room for, or 0 if there are none.
  uintptr_t rivals(const Model& model) const;
  uint64_t choose_arena(const Model& model, uint64_t room_bytes);
  Arena make_arena(const Package& package) const;
  void plan(Model& model, uint64_t room_bytes, uint64_t arena_bytes);
  void plan_caching(Model& model, uint64_t room_bytes);
  void drop_unplanned(Lock& lock, Model& model, bool cancel_others);
  uint64_t adopt_slots(Lock& lock, Model& model);
  void evict(Lock& lock, uint64_t size_bytes, const Model* spared);

  Slot& add_kept(Model& model, uint32_t page);
  Slot& add_streaming(const Package& package, uint32_t slot_class);
  void drop_kept(Lock& lock, Model& model, uint32_t page);
  template <typename Predicate>
  void drop_streaming(Lock& lock, Predicate should_drop);

  Device& device_;
  Ledger& ledger_;
  Streamer& streamer_;
  const Models& models_;
  ExpertCache cache_;
  std::list<Slot> streaming_;
  std::optional<Arena> spare_;
  uint64_t slot_bytes_ = 0;
  uint64_t clock_ = 0;  // Counts uses, to find the least recent.
  uint64_t round_ = 0;  // Counts arrangements, to order the reads of one run before the next's.
  Situation planned_;
};

}  // namespace flashmem
