// The pinned memory that pages, table rows and large tensors pass through.
#pragma once

#include <mutex>
#include <optional>

#include "memory/model.h"

namespace flashmem {

// Four chunks fill a huge page, which a disk fills sooner than scattered ones.
constexpr size_t kChunksPerBank = 4;

// The pinned memory of neighbouring chunks.
struct Bank {
  std::mutex creation;                 // Among readers, guards `memory`.
  std::unique_ptr<HostMemory> memory;  // Made on first use.
  uint64_t chunks = 0;
};

// A chunk that was read early, or is being. It keeps its staging taken.
struct EarlyChunk {
  uint32_t number;
  Slot* slot = nullptr;    // Once its page has one, where it counts as a reader.
  bool is_parked = false;  // It has been read, and no thread has it.
  const uint8_t* data = nullptr;
  std::exception_ptr error = nullptr;
};

// One chunk of pinned memory, used by one thread at a time.
struct Staging {
  Charge charge;
  Bank* bank = nullptr;
  uint64_t offset = 0;
  Queue* busy_on = nullptr;  // The queue that last copied from or to it, if any,
  uint64_t busy_until = 0;   // and that command's value.
  uint64_t returned_at = 0;  // Guarded by the engine's mutex, like the fields below.
  bool taken = false;
  std::optional<EarlyChunk> early;

  void occupy(Queue& queue, uint64_t value) {
    busy_on = &queue;
    busy_until = value;
  }
  void settle() noexcept {
    if (Queue* queue = std::exchange(busy_on, nullptr)) queue->settle(busy_until);
  }
  const HostMemory& memory() const { return *bank->memory; }
  uint8_t* data() const {
    uint8_t* start = memory().data() + offset;
    return start + (-reinterpret_cast<uintptr_t>(start) & (kBlockBytes - 1));
  }
};

}  // namespace flashmem
