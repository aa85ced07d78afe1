#include "memory/pager.h"

namespace flashmem {
namespace {

uint64_t less_or_zero(uint64_t value, uint64_t amount) { return value - std::min(value, amount); }

uint64_t read_order(uint64_t round, uint32_t launch) { return round << 32 | launch; }

// Whether `model` must leave the pages of `other` alone, unless it needs the room to stream.
bool defers_to(const Model& model, const Model& other) {
  return other.priority > model.priority || (other.expected && other.priority == model.priority);
}

bool is_idle(const Slot& slot) { return slot.pins == 0 && !slot.loading(); }

}  // namespace

uint64_t Pager::room_bytes() const {
  return ledger_.free_bytes() + slot_bytes_ + cache_.size_bytes() + streamer_.staging_bytes() +
         spare_bytes();
}

uint64_t Pager::needed_at(uint32_t launch) const { return read_order(round_, launch); }

// ---- Slots ----

Slot& Pager::add_kept(Model& model, uint32_t page) {
  const Program& program = model.package.program;
  const uint64_t cost_bytes = model.package.needs.kept_bytes[page];
  model.kept_slots[page] =
      std::make_unique<Slot>(ledger_, program.extent_of(program.pages[page]), cost_bytes, true);
  model.kept_bytes += cost_bytes;
  slot_bytes_ += cost_bytes;
  return *model.kept_slots[page];
}

Slot& Pager::add_streaming(const Package& package, uint32_t slot_class) {
  const uint64_t cost_bytes = package.needs.classes[slot_class].slot_bytes;
  Slot& slot =
      streaming_.emplace_back(ledger_, package.program.slot_classes[slot_class], cost_bytes, false);
  slot_bytes_ += cost_bytes;
  return slot;
}

void Pager::drop_kept(Lock& lock, Model& model, uint32_t page) {
  std::unique_ptr<Slot>& slot = model.kept_slots[page];
  if (!slot) return;
  model.resident = false;
  streamer_.vacate(lock, *slot);
  device_.transfer().settle(slot->ready);  // A driver frees nothing that a command still uses.
  model.kept_bytes -= slot->charge.size_bytes();
  slot_bytes_ -= slot->charge.size_bytes();
  slot.reset();
}

template <typename Predicate>
void Pager::drop_streaming(Lock& lock, Predicate should_drop) {
  for (auto slot = streaming_.begin(); slot != streaming_.end();) {
    if (!should_drop(*slot)) {
      ++slot;
      continue;
    }
    streamer_.vacate(lock, *slot);
    device_.transfer().settle(slot->ready);
    slot_bytes_ -= slot->charge.size_bytes();
    slot = streaming_.erase(slot);
  }
}

Slot* Pager::acquire(Model& model, uint32_t page, uint32_t first_launch) {
  Slot* slot = model.slots[page];
  if (!slot) {
    const uint32_t slot_class = model.package.program.pages[page].slot_class;
    if (model.allotment.keeps(page)) {
      slot = &add_kept(model, page);
    } else if (model.classes[slot_class].slots < model.allotment.slots(slot_class)) {
      slot = &add_streaming(model.package, slot_class);
      slot->serves = slot_class;
      ++model.classes[slot_class].slots;
    } else {
      for (Slot& other : streaming_) {
        const bool usable = other.serves == slot_class && is_idle(other);
        if (usable && (!slot || other.last_used < slot->last_used)) slot = &other;
      }
      if (!slot) return nullptr;
    }
    streamer_.load(*slot, model, page, needed_at(first_launch));
  }
  ++slot->pins;
  return slot;
}

void Pager::unpin(Slot& slot) {
  --slot.pins;
  slot.last_used = ++clock_;
}

void Pager::unpin_all(Model& model) {
  ExpertCache::release_all(model);
  for (size_t page = 0; !model.resident && page < model.kept_slots.size(); ++page) {
    Slot* slot = model.slots[page];
    while (slot && slot->pins != 0) unpin(*slot);
  }
}

void Pager::note_resident(Model& model) {
  if (model.resident || model.kept_bytes != model.package.needs.all_page_bytes) return;
  uint64_t uploads = 0;
  for (const auto& slot : model.kept_slots) {
    if (slot->loading() || slot->error) return;
    uploads = std::max(uploads, slot->ready);
  }
  device_.transfer().wait(uploads);
  model.resident = true;
}

// ---- Planning ----

uintptr_t Pager::rivals(const Model& model) const {
  uintptr_t sum = 0;
  for (const auto& other : models_) {
    if (other.get() == &model) continue;
    const uintptr_t standing = (other->expected ? 1 : 0) + (defers_to(model, *other) ? 2 : 0) +
                               (other->priority > model.priority ? 4 : 0);
    sum += standing * reinterpret_cast<uintptr_t>(other.get());
  }
  return sum;
}

// A spare that is too large is worth its waste while models alternate, or if there is room anyway.
uint64_t Pager::choose_arena(const Model& model, uint64_t room_bytes) {
  const Package& package = model.package;
  if (spare_ && !spare_->suits(package)) spare_.reset();
  const uint64_t beside_bytes =
      model.comfortable_bytes +
      (rivals(model) != 0 ? 0 : package.needs.all_page_bytes + package.needs.all_chosen_bytes);
  if (spare_bytes() > package.arena_bytes && room_bytes - spare_bytes() >= beside_bytes) {
    return spare_bytes();
  }
  if (spare_bytes() != package.arena_bytes) spare_.reset();
  return package.arena_bytes;
}

Arena Pager::make_arena(const Package& package) const {
  Arena arena{Charge(ledger_, package.arena_bytes),
              package.buffer_bytes,
              device_.make(Extent::buffer(package.buffer_bytes), Use::kReadWrite),
              package.program.scratch,
              {},
              std::vector<int64_t>(package.value_count)};
  arena.scratch.reserve(arena.scratch_classes.size());
  for (const SlotClass& image : arena.scratch_classes) {
    arena.scratch.push_back(device_.make(image, Use::kReadWrite));
  }
  for (uint32_t i = 0; i < kViewFormats; ++i) {
    if (package.views[i]) arena.views[i] = device_.view(*arena.memory, package.view_extent(i));
  }
  return arena;
}

// Models that are expected soon keep their pages, and room to stream: taking either would cost
// them as many reads as it saves this model. A more urgent model keeps its pages even when idle,
// and room for its activations beside this run's; a less urgent one gives its pages up.
void Pager::plan(Model& model, uint64_t room_bytes, uint64_t arena_bytes) {
  model.allotment.plan_streaming(room_bytes, streamer_.readers());
  const uint64_t own_bytes = arena_bytes + model.allotment.total_bytes();
  uint64_t largest_bytes = own_bytes;
  uint64_t others_kept_bytes = 0;
  for (const auto& other : models_) {
    if (other.get() == &model) continue;
    if (defers_to(model, *other)) others_kept_bytes += other->kept_bytes;
    if (other->priority > model.priority) {
      others_kept_bytes += other->package.arena_bytes + other->cached_bytes;
    }
    if (!other->expected) continue;
    largest_bytes = std::max(largest_bytes, other->package.arena_bytes + other->comfortable_bytes);
  }
  const uint64_t left_bytes =
      less_or_zero(room_bytes, others_kept_bytes + largest_bytes - own_bytes);
  model.allotment.plan_keeping(left_bytes, [&](uint32_t page) {
    const Slot* slot = model.slots[page];
    return slot && slot->warm && !slot->kept;
  });
  plan_caching(model, left_bytes);
}

// The pages that an expected model always needs save more reads than any expert. The caches of
// such models then share what is left.
void Pager::plan_caching(Model& model, uint64_t room_bytes) {
  uint64_t spare_bytes = less_or_zero(room_bytes, model.allotment.total_bytes());
  uint64_t caches = 1, wanted_bytes = 0;
  for (const auto& other : models_) {
    if (other.get() == &model || !other->expected || other->priority != model.priority) continue;
    const Needs& needs = other->package.needs;
    spare_bytes = less_or_zero(spare_bytes, needs.all_page_bytes - other->kept_bytes);
    caches += needs.all_chosen_bytes != 0 ? 1 : 0;
    wanted_bytes += needs.all_chosen_bytes;
  }
  model.allotment.plan_caching(
      model.allotment.total_bytes() +
      std::max(spare_bytes / caches, less_or_zero(spare_bytes, wanted_bytes)));
}

void Pager::drop_unplanned(Lock& lock, Model& model, bool cancel_others) {
  for (const auto& owner : models_) {
    const bool own = owner.get() == &model;
    if (!own && cancel_others) cache_.cancel_loads(lock, *owner);
    if (owner->resident && (!own || model.allotment.keeps_all())) continue;
    for (uint32_t page = 0; page < owner->kept_slots.size(); ++page) {
      Slot* slot = owner->slots[page];
      if (!slot) continue;
      const bool unwanted =
          own ? slot->kept != model.allotment.keeps(page) : cancel_others && slot->loading();
      if (!unwanted && !slot->error) continue;
      if (slot->kept) {
        drop_kept(lock, *owner, page);
      } else {
        streamer_.vacate(lock, *slot);
      }
    }
  }
}

// Gives each class the streaming slots that suit it, up to its plan. Returns their cost.
uint64_t Pager::adopt_slots(Lock& lock, Model& model) {
  const Program& program = model.package.program;
  uint64_t adopted_bytes = 0;
  const auto adopt = [&](Slot& slot, uint32_t slot_class) {
    uint64_t& count = model.classes[slot_class].slots;
    if (slot.serves == Slot::kNoClass && count < model.allotment.slots(slot_class) &&
        slot.slot_class == program.slot_classes[slot_class]) {
      slot.serves = slot_class;
      adopted_bytes += slot.charge.size_bytes();
      ++count;
    }
  };
  for (size_t i = 0; i < model.classes.size(); ++i) {
    if (model.package.needs.classes[i].chosen_pages == 0) model.classes[i].slots = 0;
  }
  for (Slot& slot : streaming_) slot.serves = Slot::kNoClass;
  for (const bool warm : {true, false}) {
    for (Slot& slot : streaming_) {
      if (slot.model == &model && slot.warm == warm)
        adopt(slot, program.pages[slot.page].slot_class);
    }
  }
  for (Slot& slot : streaming_) {
    slot.warm = false;
    for (uint32_t i = 0; slot.model != &model && i < model.classes.size(); ++i) adopt(slot, i);
  }
  drop_streaming(lock, [&](const Slot& slot) {
    return slot.serves == Slot::kNoClass && (!slot.model || slot.model == &model);
  });
  return adopted_bytes;
}

void Pager::arrange(Lock& lock, Model& model, std::optional<Arena>& arena, bool cancel_others) {
  const Package& package = model.package;
  const uint64_t arena_bytes = arena ? arena->size_bytes() : choose_arena(model, room_bytes());
  if (!arena) arena.swap(spare_);
  const uint64_t new_arena_bytes = arena ? 0 : arena_bytes;
  const uint64_t room = room_bytes() - new_arena_bytes;
  model.last_used = ++clock_;
  ++round_;

  const Situation situation{&model, room, rivals(model)};
  if (situation != planned_) plan(model, room, arena_bytes);
  planned_ = situation;

  const bool restage = streamer_.chunk_bytes() != package.needs.staging_bytes;
  drop_unplanned(lock, model, cancel_others || restage);
  cache_.fit(lock, model);
  if (restage) streamer_.resize_staging(lock, 0, package.needs.staging_bytes);
  const uint64_t chunks = model.allotment.staging_chunks();
  const uint64_t held_bytes =
      adopt_slots(lock, model) + model.kept_bytes + model.cached_bytes +
      std::min(chunks, streamer_.staging_chunks()) * package.needs.staging_bytes;
  const uint64_t missing_bytes = model.allotment.total_bytes() - held_bytes + new_arena_bytes;
  if (streamer_.staging_chunks() > chunks && ledger_.free_bytes() < missing_bytes) {
    streamer_.resize_staging(lock, chunks, package.needs.staging_bytes);
  }
  evict(lock, missing_bytes, &model);
  if (streamer_.staging_chunks() < chunks) {
    streamer_.resize_staging(lock, chunks, package.needs.staging_bytes);
  }
  if (!arena) arena = make_arena(package);
}

void Pager::recycle(std::optional<Arena>& arena) {
  if (arena) spare_.swap(arena);
  arena.reset();
}

// ---- Reading ahead of a run ----

bool Pager::plan_ahead(Model& model, uint64_t returning_bytes) {
  const Package& package = model.package;
  const uint64_t room = room_bytes() + returning_bytes;
  if (streamer_.staging_chunks() == 0 || streamer_.chunk_bytes() < package.needs.staging_bytes ||
      room < package.min_run_bytes()) {
    return false;
  }
  if (std::get<0>(planned_) != &model) plan(model, room - package.arena_bytes, package.arena_bytes);
  return true;
}

bool Pager::plan_first(Lock& lock, Model& model, uint64_t returning_bytes) {
  const Package& package = model.package;
  make_room(lock, kNoBudget);
  plan(model, room_bytes() + returning_bytes - package.arena_bytes, package.arena_bytes);
  const uint64_t chunks = std::min(model.allotment.staging_chunks(),
                                   ledger_.free_bytes() / package.needs.staging_bytes);
  streamer_.resize_staging(lock, chunks, package.needs.staging_bytes);
  return chunks != 0;
}

void Pager::warm(Model& model, const Entry& entry) {
  const Program& program = model.package.program;
  const Needs& needs = model.package.needs;
  const uint32_t horizon = model.resident ? 0 : entry.step(0).horizon;
  for (const Visit& visit : entry.visits) {
    if (visit.first_launch >= horizon) return;
    if (Slot* present = model.slots[visit.page]) {
      present->warm = true;
      continue;
    }
    const Page& page = program.pages[visit.page];
    const SlotClass& slot_class = program.slot_classes[page.slot_class];
    Slot* slot = nullptr;
    if (model.allotment.keeps(visit.page) && ledger_.free_bytes() >= needs.kept_bytes[visit.page]) {
      slot = &add_kept(model, visit.page);
    } else {
      const uint64_t planned = model.allotment.slots(page.slot_class);
      if (planned == 0) continue;
      uint64_t suitable = 0;
      uint64_t warmed = 0;
      for (Slot& other : streaming_) {
        if (!(other.slot_class == slot_class)) continue;
        ++suitable;
        warmed += other.warm ? 1 : 0;
        if (!other.warm && is_idle(other) && (!slot || other.last_used < slot->last_used)) {
          slot = &other;
        }
      }
      if (suitable < planned && ledger_.free_bytes() >= needs.classes[page.slot_class].slot_bytes) {
        slot = &add_streaming(model.package, page.slot_class);
      }
      if (!slot || warmed >= planned) return;
    }
    slot->warm = true;
    slot->last_used = ++clock_;
    streamer_.load(*slot, model, visit.page, read_order(round_ + 1, visit.first_launch));
  }
}

// ---- Eviction ----

// Cheapest to lose first: slots that stream nothing now, the spare arena, experts, kept pages.
void Pager::evict(Lock& lock, uint64_t size_bytes, const Model* spared) {
  const auto is_short = [&] { return ledger_.free_bytes() < size_bytes; };
  if (!is_short()) return;
  drop_streaming(lock, [&](const Slot& slot) {
    return (!spared || slot.serves == Slot::kNoClass) && is_short();
  });
  if (is_short()) spare_.reset();
  while (is_short()) {
    const auto standing = [](const Model& model) {
      return std::tuple(model.priority, model.expected, model.cached_bytes == 0, model.last_used);
    };
    Model* victim = nullptr;
    for (const auto& model : models_) {
      if (model.get() == spared || model->kept_bytes + model->cached_bytes == 0) continue;
      if (!victim || standing(*model) < standing(*victim)) victim = model.get();
    }
    if (!victim) return;
    if (victim->cached_bytes != 0) {
      cache_.evict(lock, *victim, size_bytes);
      continue;
    }
    const std::vector<uint32_t>& order = victim->package.program.plan.keep_order;
    for (auto page = order.rbegin(); page != order.rend() && is_short(); ++page) {
      drop_kept(lock, *victim, *page);
    }
  }
}

void Pager::make_room(Lock& lock, uint64_t size_bytes) {
  evict(lock, size_bytes, nullptr);
  if (ledger_.free_bytes() < size_bytes) streamer_.resize_staging(lock, 0, 0);
}

void Pager::forget(Lock& lock, Model& model) {
  cache_.evict(lock, model, UINT64_MAX);
  // Last first, so that readers do not move on to a page that is about to go.
  for (size_t page = model.kept_slots.size(); page-- > 0;) {
    drop_kept(lock, model, static_cast<uint32_t>(page));
  }
  drop_streaming(lock, [&](const Slot& slot) { return slot.model == &model; });
  planned_ = {};
}

}  // namespace flashmem
