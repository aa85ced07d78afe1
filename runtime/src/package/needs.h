// What a program's pages need of a budget, to stream and to stay.
#pragma once

#include "package/footprint.h"

namespace flashmem {

// Covers the host record of one slot.
constexpr uint64_t kSlotRecordBytes = 256;
// Inputs and outputs above this size go through staging, in parallel.
constexpr uint64_t kStagedBytes = 1 << 20;
// Table rows that one reader fetches at a time, if staging holds that many.
constexpr uint64_t kRowsPerPiece = 16;

constexpr uint64_t kMostSlabSlots = 32, kMostSlabBytes = 64 << 20;

struct ClassNeeds {
  uint64_t min_slots = 0;   // The most pages in overlapping visits.
  uint64_t slot_bytes = 0;  // The cost of one streaming slot.
  uint64_t page_bytes = 0;  // The cost of keeping every page.
  // A class of sets has this many pages instead. They are cached, in slots of `slot_bytes`.
  uint64_t chosen_pages = 0;
  // Unless 0, this many of those share a slab and its padding. One slab may have fewer.
  uint64_t slab_slots = 0;
};

struct Needs {
  // The program has passed verify_paging.
  Needs(const Program& program, const Footprint& footprint);

  // The least that a run needs beside its arena.
  uint64_t min_stream_bytes() const { return staging_bytes + min_slot_bytes; }

  std::vector<ClassNeeds> classes;
  std::vector<uint64_t> kept_bytes;  // The cost of keeping each visited page.
  uint64_t staging_bytes = 0;        // One staging chunk, with room to align a direct read.
  uint64_t min_slot_bytes = 0;
  uint64_t all_page_bytes = 0;    // Of the pages that are visited.
  uint64_t all_chosen_bytes = 0;  // Of a slot for each of the others.
  uint64_t slab_spare_bytes = 0;  // The padding of those with fewer.
  uint64_t pieces = 0;            // Jobs for the readers in a first run, at most.
};

}  // namespace flashmem
