#include "memory/allotment.h"

#include <algorithm>
#include <optional>

namespace flashmem {

Allotment::Allotment(const Program& program, const Needs& needs, const Plan& plan)
    : program_(program),
      needs_(needs),
      plan_(plan),
      classes_(needs.classes.size()),
      kept_(program.pages.size()) {}

void Allotment::start_at_minimum() {
  std::fill(kept_.begin(), kept_.end(), false);
  for (size_t i = 0; i < classes_.size(); ++i) {
    classes_[i] = {needs_.classes[i].min_slots, needs_.classes[i].page_bytes};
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
  total_bytes_ = staging_ * needs_.staging_bytes;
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

  // Not reading at all beats reading quickly, so staging never displaces the last page.
  const uint64_t rest_bytes = needs_.all_page_bytes - needs_.min_slot_bytes;
  if (rest_bytes <= room_bytes - total_bytes_) {
    add_staging(2 * readers, room_bytes - rest_bytes);
    add_slots(UINT64_MAX, room_bytes);
    return;
  }
  // In order of gain: overlap reading with uploading, then with computing, then read in parallel.
  add_staging(2, room_bytes);
  add_slots(1, room_bytes);
  add_staging(readers, room_bytes);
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

bool Allotment::try_keep(uint32_t page, uint64_t room_bytes) {
  const Page& record = program_.pages[page];
  Share& share = classes_[record.slot_class];
  const uint64_t page_bytes = slot_cost(record.size_bytes);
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
