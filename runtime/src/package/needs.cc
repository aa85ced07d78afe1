#include "package/needs.h"

#include <algorithm>

#include "package/source.h"

namespace flashmem {
namespace {

void count_overlaps(const Program& program, const Entry& entry, std::vector<ClassNeeds>& classes,
                    std::vector<uint64_t>& present) {
  const auto class_of = [&](const Visit& visit) { return program.pages[visit.page].slot_class; };
  auto departure = entry.departures.begin();
  for (const Visit& visit : entry.visits) {
    for (; entry.visits[*departure].last_launch < visit.first_launch; ++departure) {
      --present[class_of(entry.visits[*departure])];
    }
    uint64_t& most = classes[class_of(visit)].min_slots;
    most = std::max(most, ++present[class_of(visit)]);
  }
  for (; departure != entry.departures.end(); ++departure) {
    --present[class_of(entry.visits[*departure])];
  }
}

uint64_t count_pieces(const Program& program, const Entry& entry) {
  uint64_t pieces = 0;
  for (const Visit& visit : entry.visits) pieces += program.pages[visit.page].checksums.size();
  for (const Lookup& lookup : entry.lookups) {
    const Tensor& indices = entry.inputs[lookup.input];
    const uint64_t row_bytes = program.tables[lookup.table].row_bytes;
    const uint64_t rows = std::clamp<uint64_t>(program.chunk_bytes / row_bytes, 1, kRowsPerPiece);
    pieces += (indices.size_bytes / indices.element_bytes + rows - 1) / rows;
  }
  for (const auto* tensors : {&entry.inputs, &entry.outputs}) {
    for (const Tensor& tensor : *tensors) {
      if (tensor.size_bytes > kStagedBytes) pieces += tensor.size_bytes / program.chunk_bytes;
    }
  }
  return pieces;
}

// Slabs also keep a mixture under the 4,096 allocations that are all a Vulkan device must allow.
uint64_t slab_slots(const Program& program, size_t slot_class) {
  constexpr uint64_t kAssuredRows = 4096;
  const SlotClass& extent = program.slot_classes[slot_class];
  uint64_t count = std::min(kMostSlabSlots, kMostSlabBytes / extent.size_bytes);
  if (extent.format != Format::kBuffer) count = std::min(count, kAssuredRows / extent.rows());
  for (const PageSet& set : program.sets) {
    if (program.pages[set.first_page].slot_class == slot_class)
      count = std::min<uint64_t>(count, set.members);
  }
  return std::max<uint64_t>(count, 1);
}

}  // namespace

Needs::Needs(const Program& program, const Footprint& footprint)
    : classes(program.slot_classes.size()), kept_bytes(program.first_chosen()) {
  const auto cost = [&](const SlotClass& extent) {
    return footprint.size_of(extent, true) + kSlotRecordBytes;
  };
  std::vector<uint64_t> present(classes.size());
  for (const Entry& entry : program.entries) {
    count_overlaps(program, entry, classes, present);
    pieces = std::max(pieces, count_pieces(program, entry));
  }

  uint64_t payload_bytes = program.chunk_bytes;
  for (const Table& table : program.tables) {
    payload_bytes = std::max(payload_bytes, round_up(table.row_bytes, kBlockBytes));
  }
  staging_bytes = payload_bytes + 2 * kBlockBytes;

  for (size_t number = 0; number < program.pages.size(); ++number) {
    const Page& page = program.pages[number];
    if (number < program.first_chosen()) {
      kept_bytes[number] = cost(program.extent_of(page));
      classes[page.slot_class].page_bytes += kept_bytes[number];
    } else {
      ++classes[page.slot_class].chosen_pages;
      pieces += page.checksums.size();
    }
  }
  for (size_t i = 0; i < classes.size(); ++i) {
    ClassNeeds& needs = classes[i];
    const SlotClass& extent = program.slot_classes[i];
    needs.slot_bytes = cost(extent);
    if (needs.chosen_pages != 0 && footprint.pads()) {
      needs.slab_slots = slab_slots(program, i);
      const uint64_t padding_bytes = footprint.most_padding_bytes(extent);
      const uint64_t shared_bytes = extent.size_bytes + padding_bytes / needs.slab_slots + 1;
      needs.slot_bytes = std::min(needs.slot_bytes, shared_bytes + kSlotRecordBytes);
      slab_spare_bytes += padding_bytes;
    }
    min_slot_bytes += std::min(needs.min_slots * needs.slot_bytes, needs.page_bytes);
    all_page_bytes += needs.page_bytes;
    min_slot_bytes += needs.chosen_pages != 0 ? needs.slot_bytes : 0;
    all_chosen_bytes += needs.chosen_pages * needs.slot_bytes;
  }
}

}  // namespace flashmem
