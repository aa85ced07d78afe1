// A verified program, and what it needs from a budget. Safe from any thread; involves no device.
#pragma once

#include <algorithm>
#include <array>
#include <mutex>

#include "package/header.h"
#include "package/needs.h"
#include "package/terms.h"

namespace flashmem {

// Covers the engine's own structures and the touched part of its threads' stacks.
constexpr uint64_t kEngineBytes = 256 << 10;

struct Package {
  // Its costs are a device's, if `real` is given, and otherwise those that it states.
  Package(std::string_view program_bytes, const Header& header, const char* source_name,
          const Footprint* real = nullptr);
  Package(const Package&) = delete;
  Package& operator=(const Package&) = delete;

  // Held from load to close.
  uint64_t fixed_bytes() const {
    return bookkeeping_bytes + needs.slab_spare_bytes + state_bytes + program.reserved_bytes;
  }
  // What each state after the first adds.
  uint64_t further_state_bytes() const {
    return state_bytes + program.state_parts.size() * kSlotRecordBytes;
  }
  uint64_t min_run_bytes() const { return arena_bytes + needs.min_stream_bytes(); }
  // The program's bytes are gone before the first run, so the two share their room.
  uint64_t min_working_bytes() const { return std::max(min_run_bytes(), load_bytes); }

  // These fail if there is no such attachment. `source` is the package's own.
  const Attachment& attachment(size_t index) const;
  void read_attachment(const Source& source, size_t index, void* to, uint64_t size_bytes) const;

  // An entry's inputs and then its outputs: at their bounds, and with each axis at its least.
  const flashmem_tensor_info* tensors(size_t entry) const {
    return tensors_.data() + first_tensor_[entry];
  }
  const flashmem_tensor_info* min_tensors(size_t entry) const {
    return (min_tensors_.empty() ? tensors_ : min_tensors_).data() + first_tensor_[entry];
  }

  // Of the arena's view with this number. Its width is all that it has.
  Extent view_extent(uint32_t view) const {
    const auto format = static_cast<Format>(view + 1);
    const uint64_t texel_bytes = row_bytes(format, 1), texels = buffer_bytes / texel_bytes;
    return {format, static_cast<uint32_t>(texels), texels * texel_bytes};
  }

  std::string name;
  Program program;
  Needs needs;
  uint64_t bookkeeping_bytes = 0;  // This object, and a Model made from it.
  uint64_t load_bytes = 0;
  // These three are as stated, on any device. The second keeps every page, with any number of
  // readers.
  uint64_t min_budget_bytes = 0;
  uint64_t resident_budget_bytes = 0;
  uint64_t stated_arena_bytes = 0;
  uint64_t state_bytes = 0;
  uint64_t arena_bytes = 0;    // The largest entry's, the scratch images and a run's values.
  uint64_t buffer_bytes = 16;  // The part of that which is the arena's buffer. Never empty.
  std::array<bool, kViewFormats> views{};  // By Format less 1: whether a launch reads the arena so.
  size_t value_count = 0;                  // The most variables and terms of any entry.
  size_t read_back_count = 0;  // The most int32 that a step or an entry's guards read at once.

  // Room to check a run's arguments without allocating.
  mutable std::mutex forecast_mutex;
  mutable std::vector<Range> forecast;  // Guarded by forecast_mutex.

 private:
  void weigh(const Footprint& footprint);
  uint64_t resident_run_bytes() const;
  void describe_tensors();
  void describe_min_tensors();

  std::vector<size_t> first_tensor_;  // By entry.
  std::vector<flashmem_tensor_info> tensors_;
  std::vector<flashmem_tensor_info> min_tensors_;  // Empty if no tensor varies.
  std::vector<uint64_t> min_sizes_;
};

}  // namespace flashmem
