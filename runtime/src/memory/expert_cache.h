// The pages that runs choose, held in whatever room a budget leaves. The coldest makes way.
//
// A page's heat is a count of its uses that halves every 8 tokens. Evicting the least recently used
// instead would never hit with less room than one token takes, since layers come round in turn.
//
// With room for every page, a conversation's model holds each set whole, in one slab, so that its
// tokens need not wait for their routes. No kernel reads such a slab until all of it has arrived,
// and none of its slots ever takes another page.
#pragma once

#include "memory/streamer.h"

namespace flashmem {

// Methods are called with the engine's mutex held and, unless static or const, with the turn.
class ExpertCache {
 public:
  ExpertCache(Device& device, Ledger& ledger, Streamer& streamer)
      : device_(device), ledger_(ledger), streamer_(streamer) {}

  // Of all models' slots.
  uint64_t size_bytes() const { return size_bytes_; }

  // Notes that `tokens` tokens have used each member `uses(member)` times.
  template <typename Uses>
  static void note_uses(Model& model, const PageSet& set, int64_t tokens, Uses uses) {
    const auto [kept, gain] = weights_for(tokens);
    float* heat = &model.heat[set.first_page - model.package.program.first_chosen()];
    for (uint32_t member = 0; member < set.members; ++member) {
      heat[member] = heat[member] * kept + gain * static_cast<float>(uses(member));
    }
  }

  // These two pin the page's slot, unless it is pinned already. The first is for a page that has
  // one. The second starts loading the page, and is false if no slot can be had yet.
  void hold(Slot& slot, uint64_t needed_at);
  bool load(Lock& lock, Model& model, uint32_t page, uint64_t needed_at);
  // Starts loading a set whole, if it is to be. False if it is not held that way.
  bool hold_whole(Lock& lock, Model& model, const PageSet& set, uint64_t needed_at);
  // Whether the set is held whole and has yet to arrive. Fails if a read of it did.
  static bool awaits_whole(Model& model, const PageSet& set);
  static void release_all(Model& model);
  // Starts loading the hottest pages that the allotment has room for, behind every other read.
  void warm(Lock& lock, Model& model);

  // For the rest, the compute queue must be empty and no slot pinned.
  void cancel_loads(Lock& lock, Model& model);
  // Frees the slots that the allotment lacks.
  void fit(Lock& lock, Model& model);
  // Frees slots until the ledger has `size_bytes` free, or the model has none.
  void evict(Lock& lock, Model& model, uint64_t size_bytes);

 private:
  // What stays of the heat over these tokens, and what one use among them adds.
  static std::pair<float, float> weights_for(int64_t tokens);
  // A new one if the allotment has room, or else the coldest that no one is using.
  Slot* find_slot(Model& model, uint32_t slot_class);
  // Adds empty slots at the end.
  void add_slab(Model& model, uint32_t slot_class, uint64_t count);
  void fill(Lock& lock, Slot& slot, Model& model, uint32_t page, uint64_t needed_at);
  // Offers each slab, the coldest first.
  template <typename Predicate>
  void drop(Lock& lock, Model& model, Predicate should_drop);

  Device& device_;
  Ledger& ledger_;
  Streamer& streamer_;
  uint64_t size_bytes_ = 0;
};

}  // namespace flashmem
