#include "memory/expert_cache.h"

#include <cmath>
#include <numeric>

namespace flashmem {
namespace {

constexpr float kHalfLifeTokens = 8;

bool fits_one_slab(const Device& device, const SlotClass& slot_class, uint64_t count) {
  const flashmem_device_info& info = device.info();
  return count * slot_class.size_bytes <=
             std::min<uint64_t>(info.max_allocation_bytes, INT32_MAX) &&
         (slot_class.format == Format::kBuffer ||
          count * slot_class.rows() <= info.max_image_height);
}

// As many as waste the least of a driver's rounding, which the budget would not cover: on NVIDIA an
// expert of 2.5 MiB would take 4.
uint64_t slab_slots(const Device& device, const SlotClass& slot_class) {
  const uint64_t step_bytes = device.allocation_step_bytes();
  if (step_bytes == 0) return 1;
  const auto bytes_each = [&](uint64_t count) {
    return round_up(count * slot_class.size_bytes, step_bytes) / count;
  };
  uint64_t best = 1;
  for (uint64_t count = 2; count <= kMostSlabSlots; ++count) {
    if (!fits_one_slab(device, slot_class, count) || count * slot_class.size_bytes > kMostSlabBytes)
      break;
    if (bytes_each(count) < bytes_each(best)) best = count;
  }
  return best;
}

float heat_of(const Model& model, uint32_t page) {
  return model.heat[page - model.package.program.first_chosen()];
}

// An empty slot is colder than any page.
float heat_of(const Slot& slot) { return slot.model ? heat_of(*slot.model, slot.page) : -1; }

}  // namespace

// A prompt's uses count as if they were spread evenly over it.
std::pair<float, float> ExpertCache::weights_for(int64_t tokens) {
  const auto count = static_cast<float>(std::max<int64_t>(tokens, 1));
  const float kept = std::exp2(-count / kHalfLifeTokens);
  return {kept, (1 - kept) / (1 - std::exp2(-1 / kHalfLifeTokens)) / count};
}

void ExpertCache::hold(Slot& slot, uint64_t needed_at) {
  if (std::exchange(slot.pins, 1) != 0) return;
  if (slot.queued) streamer_.hasten(slot, needed_at);
  // Another's read failed.
  if (slot.error && !slot.loading()) streamer_.load(slot, *slot.model, slot.page, needed_at);
}

void ExpertCache::add_slab(Model& model, uint32_t slot_class, uint64_t count) {
  const SlotClass& record = model.package.program.slot_classes[slot_class];
  const uint64_t cost_bytes = model.package.needs.classes[slot_class].slot_bytes;
  auto& slots = model.cache_slots;
  const size_t first = slots.size();
  try {
    for (uint64_t i = 0; i < count; ++i)
      slots.push_back(std::make_unique<Slot>(ledger_, record, cost_bytes, false));
  } catch (...) {
    slots.resize(first);
    throw;
  }
  for (uint64_t i = 0; i < count; ++i) {
    Slot& slot = *slots[first + i];
    slot.serves = slot_class;
    slot.slab = slots[first].get();
    slot.slab_slots = count;
    slot.slab_place = i;
    model.cached_bytes += slot.charge.size_bytes();
    size_bytes_ += slot.charge.size_bytes();
  }
  model.classes[slot_class].slots += count;
}

bool ExpertCache::hold_whole(Lock& lock, Model& model, const PageSet& set, uint64_t needed_at) {
  Slot** const slots = &model.slots[set.first_page];
  if (slots[0] && slots[0]->whole != Whole::kNo) {
    for (uint32_t member = 0; member < set.members; ++member) hold(*slots[member], needed_at);
    return true;
  }
  const uint32_t slot_class = model.package.program.pages[set.first_page].slot_class;
  if (model.states.empty() || !model.allotment.caches_all() ||
      set.members > model.allotment.cache_slots(slot_class) - model.classes[slot_class].slots ||
      !fits_one_slab(device_, model.package.program.slot_classes[slot_class], set.members) ||
      std::any_of(slots, slots + set.members, [](const Slot* slot) { return slot != nullptr; })) {
    return false;
  }
  add_slab(model, slot_class, set.members);
  const size_t first = model.cache_slots.size() - set.members;
  for (uint32_t member = 0; member < set.members; ++member) {
    fill(lock, *model.cache_slots[first + member], model, set.first_page + member, needed_at);
  }
  slots[0]->whole = Whole::kArriving;
  ++model.whole_sets;
  return true;
}

bool ExpertCache::awaits_whole(Model& model, const PageSet& set) {
  Slot* const first = model.slots[set.first_page];
  if (!first || first->whole != Whole::kArriving) return false;
  for (uint32_t member = 0; member < set.members; ++member) {
    const Slot& slot = *model.slots[set.first_page + member];
    if (slot.loading()) return true;
    if (slot.error) std::rethrow_exception(slot.error);
    first->ready = std::max(first->ready, slot.ready);
  }
  first->whole = Whole::kArrived;
  return false;
}

Slot* ExpertCache::find_slot(Model& model, uint32_t slot_class) {
  Slot* coldest = nullptr;
  for (const auto& slot : model.cache_slots) {
    const bool is_free = slot->serves == slot_class && slot->pins == 0 && slot->readers == 0 &&
                         slot->slab->whole == Whole::kNo;
    if (is_free && (!coldest || heat_of(*slot) < heat_of(*coldest))) coldest = slot.get();
  }
  const uint64_t room = model.allotment.cache_slots(slot_class) - model.classes[slot_class].slots;
  if (room == 0 || (coldest && !coldest->model)) return coldest;
  const SlotClass& record = model.package.program.slot_classes[slot_class];
  const uint64_t stated = model.package.needs.classes[slot_class].slab_slots;
  add_slab(model, slot_class, std::min(room, stated != 0 ? stated : slab_slots(device_, record)));
  return model.cache_slots.back().get();
}

void ExpertCache::fill(Lock& lock, Slot& slot, Model& model, uint32_t page, uint64_t needed_at) {
  streamer_.vacate(lock, slot);
  streamer_.load(slot, model, page, needed_at);
}

bool ExpertCache::load(Lock& lock, Model& model, uint32_t page, uint64_t needed_at) {
  Slot* slot = find_slot(model, model.package.program.pages[page].slot_class);
  if (!slot) return false;
  fill(lock, *slot, model, page, needed_at);
  slot->pins = 1;
  return true;
}

void ExpertCache::release_all(Model& model) {
  for (const auto& slot : model.cache_slots) slot->pins = 0;
}

void ExpertCache::warm(Lock& lock, Model& model) {
  const Program& program = model.package.program;
  for (const PageSet& set : program.sets) {
    if (!model.slots[set.first_page]) hold_whole(lock, model, set, UINT64_MAX);
  }
  std::vector<uint32_t> pages(program.chosen_pages());
  std::iota(pages.begin(), pages.end(), program.first_chosen());
  std::sort(pages.begin(), pages.end(),
            [&](uint32_t a, uint32_t b) { return heat_of(model, a) > heat_of(model, b); });
  for (const uint32_t page : pages) {
    if (heat_of(model, page) == 0) return;
    if (model.slots[page]) continue;
    Slot* slot = find_slot(model, program.pages[page].slot_class);
    if (slot && heat_of(*slot) < heat_of(model, page)) fill(lock, *slot, model, page, UINT64_MAX);
  }
}

template <typename Predicate>
void ExpertCache::drop(Lock& lock, Model& model, Predicate should_drop) {
  auto& slots = model.cache_slots;
  // A slab is as warm as its first slot, which owns the memory.
  const auto rank = [](const std::unique_ptr<Slot>& slot) {
    return std::tuple(heat_of(*slot->slab), slot->slab, slot->slab_place);
  };
  std::sort(slots.begin(), slots.end(), [&](auto& a, auto& b) { return rank(a) < rank(b); });
  for (auto end = slots.begin(); end != slots.end();) {
    const auto first = std::exchange(end, end + (*end)->slab_slots);
    if (!should_drop(**first)) continue;
    if ((*first)->whole != Whole::kNo) --model.whole_sets;
    for (auto slot = first; slot != end; ++slot) {
      streamer_.vacate(lock, **slot);
      device_.transfer().settle((*slot)->ready);  // A driver frees nothing that a command uses.
      --model.classes[(*slot)->serves].slots;
      model.cached_bytes -= (*slot)->charge.size_bytes();
      size_bytes_ -= (*slot)->charge.size_bytes();
    }
    for (auto slot = first; slot != end; ++slot) slot->reset();
  }
  slots.erase(std::remove(slots.begin(), slots.end(), nullptr), slots.end());
}

void ExpertCache::cancel_loads(Lock& lock, Model& model) {
  if (model.whole_sets != 0)
    drop(lock, model, [](const Slot& slot) { return slot.whole == Whole::kArriving; });
  for (const auto& slot : model.cache_slots) {
    if (slot->loading()) streamer_.vacate(lock, *slot);
  }
}

void ExpertCache::fit(Lock& lock, Model& model) {
  if (model.whole_sets != 0 && !model.allotment.caches_all()) {
    drop(lock, model, [](const Slot& slot) { return slot.whole != Whole::kNo; });
  }
  const auto is_over = [&](size_t slot_class) {
    return model.package.needs.classes[slot_class].chosen_pages != 0 &&
           model.classes[slot_class].slots > model.allotment.cache_slots(slot_class);
  };
  for (size_t slot_class = 0; slot_class < model.classes.size(); ++slot_class) {
    if (is_over(slot_class))
      drop(lock, model, [&](const Slot& slot) { return is_over(slot.serves); });
    // Growing makes another short slab, and the budget has the padding of only one.
    const uint64_t full = model.package.needs.classes[slot_class].slab_slots;
    const auto is_short = [&](const Slot& slot) {
      return slot.serves == slot_class && slot.slab_slots < full;
    };
    if (full > 1 && model.classes[slot_class].slots < model.allotment.cache_slots(slot_class) &&
        std::any_of(model.cache_slots.begin(), model.cache_slots.end(),
                    [&](const auto& slot) { return is_short(*slot); })) {
      drop(lock, model, is_short);
    }
  }
}

void ExpertCache::evict(Lock& lock, Model& model, uint64_t size_bytes) {
  drop(lock, model, [&](const Slot&) { return ledger_.free_bytes() < size_bytes; });
}

}  // namespace flashmem
