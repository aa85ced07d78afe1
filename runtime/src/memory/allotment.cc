#include "memory/allotment.h"

#include <algorithm>
#include <optional>

namespace flashmem {
namespace {

// With this many slots of a class, the experts that a token lacks are read side by side.
constexpr uint64_t kWorkingCacheSlots = 4;

}  // namespace

Allotment::Allotment(const Program& program, const Needs& needs, const Plan& plan)
    : program_(program),
      needs_(needs),
      plan_(plan),
      classes_(needs.classes.size()),
      kept_(program.first_chosen()) {}

void Allotment::start_at_minimum() {
  std::fill(kept_.begin(), kept_.end(), false);
  cache_bytes_ = 0;
  for (size_t i = 0; i < classes_.size(); ++i) {
    const ClassNeeds& needs = needs_.classes[i];
    classes_[i] = {needs.min_slots, needs.page_bytes, std::min<uint64_t>(needs.chosen_pages, 1)};
    cache_bytes_ += classes_[i].cache_slots * needs.slot_bytes;
  }
  staging_ = 1;
  lookahead_bytes_ = 0;
  order_cut_short_ = false;
  total_bytes_ = needs_.min_stream_bytes();
}

void Allotment::assign(uint64_t staging_chunks, const std::vector<uint32_t>& slots,
                       const std::vector<uint32_t>& kept) {
  start_at_minimum();
  staging_ = staging_chunks;
  total_bytes_ = staging_ * needs_.staging_bytes + cache_bytes_;
  for (size_t i = 0; i < classes_.size(); ++i) {
    classes_[i].slots = slots[i];
    total_bytes_ += cost(i, classes_[i]);
  }
  for (const uint32_t page : kept) {
    if (!kept_[page]) try_keep(page, UINT64_MAX);
  }
}

void Allotment::plan_streaming(uint64_t room_bytes, uint64_t readers) {
  start_at_minimum();
  if (plan_.planned) {
    follow_stream_order(room_bytes, readers);
    return;
  }

  uint64_t rest_bytes = needs_.all_page_bytes + needs_.all_chosen_bytes - needs_.min_slot_bytes;
  if (cache_bytes_ != 0 && rest_bytes > room_bytes - total_bytes_) {
    rest_bytes -= needs_.all_chosen_bytes - cache_bytes_;
    add_staging(readers, room_bytes);
    for (size_t i = 0; i < classes_.size(); ++i) {
      add_cache_slots(i, kWorkingCacheSlots - 1, room_bytes);
    }
  }
  // Not reading at all beats reading quickly, so staging never displaces the last page.
  if (rest_bytes <= room_bytes - total_bytes_) {
    add_staging(2 * readers, room_bytes - rest_bytes);
    add_slots(UINT64_MAX, room_bytes);
    return;
  }
  // Staging comes first: it lets readers work in parallel, and while the one slot is in use.
  add_staging(readers, room_bytes);
  add_slots(1, room_bytes);
  add_slots(UINT64_MAX, room_bytes);
  add_staging(2 * readers, room_bytes);
}

void Allotment::follow_stream_order(uint64_t room_bytes, uint64_t readers) {
  for (const uint32_t step : plan_.stream_order) {
    if (step == kStagingStep && staging_ == 2 * readers) continue;
    uint64_t growth = needs_.staging_bytes;
    if (step != kStagingStep) {
      const Share& share = classes_[step - 1];
      growth = cost(step - 1, {share.slots + 1, share.unkept_bytes}) - cost(step - 1, share);
    }
    if (growth > room_bytes - total_bytes_) {
      order_cut_short_ = true;
      return;
    }
    ++(step == kStagingStep ? staging_ : classes_[step - 1].slots);
    total_bytes_ += growth;
  }
}

void Allotment::add_staging(uint64_t up_to, uint64_t room_bytes) {
  while (staging_ < std::min(up_to, needs_.pieces) &&
         needs_.staging_bytes <= room_bytes - total_bytes_) {
    ++staging_;
    total_bytes_ += needs_.staging_bytes;
  }
}

// Each slot goes to the class whose extra slots cover the smallest part of its pages.
void Allotment::add_slots(uint64_t extra_per_class, uint64_t room_bytes) {
  for (;;) {
    std::optional<size_t> best;
    std::pair<double, uint64_t> best_rank;
    uint64_t best_growth = 0;
    for (size_t i = 0; i < classes_.size(); ++i) {
      const ClassNeeds& needs = needs_.classes[i];
      const Share& share = classes_[i];
      const uint64_t extra = share.slots - needs.min_slots;
      const uint64_t growth = cost(i, {share.slots + 1, share.unkept_bytes}) - cost(i, share);
      const uint64_t capacity = program_.slot_classes[i].size_bytes;
      if (growth == 0 || extra >= extra_per_class || growth > room_bytes - total_bytes_ ||
          capacity > plan_.lookahead_bytes - lookahead_bytes_) {
        continue;
      }
      // Among equals, the class with the most to read comes first.
      const std::pair rank{
          static_cast<double>(extra * needs.slot_bytes) / static_cast<double>(needs.page_bytes),
          UINT64_MAX - needs.page_bytes};
      if (!best || rank < best_rank) {
        best = i;
        best_rank = rank;
        best_growth = growth;
      }
    }
    if (!best) return;
    ++classes_[*best].slots;
    lookahead_bytes_ += program_.slot_classes[*best].size_bytes;
    total_bytes_ += best_growth;
  }
}

void Allotment::add_cache_slots(size_t slot_class, uint64_t count, uint64_t room_bytes) {
  const ClassNeeds& needs = needs_.classes[slot_class];
  uint64_t& slots = classes_[slot_class].cache_slots;
  const uint64_t fitting = (room_bytes - std::min(room_bytes, total_bytes_)) / needs.slot_bytes;
  count = std::min({count, fitting, needs.chosen_pages - slots});
  slots += count;
  cache_bytes_ += count * needs.slot_bytes;
  total_bytes_ += count * needs.slot_bytes;
}

void Allotment::plan_caching(uint64_t room_bytes) {
  if (caches_all() || room_bytes <= total_bytes_) return;
  const double share =
      std::min(1.0, static_cast<double>(room_bytes - total_bytes_) /
                        static_cast<double>(needs_.all_chosen_bytes - cache_bytes_));
  for (size_t i = 0; i < classes_.size(); ++i) {
    const auto rest = static_cast<double>(needs_.classes[i].chosen_pages - classes_[i].cache_slots);
    add_cache_slots(i, static_cast<uint64_t>(share * rest), room_bytes);
  }
  for (size_t i = 0; i < classes_.size(); ++i) add_cache_slots(i, 1, room_bytes);
}

bool Allotment::try_keep(uint32_t page, uint64_t room_bytes) {
  const Page& record = program_.pages[page];
  Share& share = classes_[record.slot_class];
  const uint64_t page_bytes = needs_.kept_bytes[page];
  const Share after{share.slots, share.unkept_bytes - page_bytes};
  const uint64_t total_bytes =
      total_bytes_ + page_bytes + cost(record.slot_class, after) - cost(record.slot_class, share);
  if (total_bytes > room_bytes) return false;
  share = after;
  kept_[page] = true;
  total_bytes_ = total_bytes;
  return true;
}

}  // namespace flashmem
