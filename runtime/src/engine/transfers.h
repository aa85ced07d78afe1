// What a run moves between the caller, the package's tables and its arena.
#pragma once

#include "engine/run.h"
#include "memory/streamer.h"

namespace flashmem {

// Holds a turn's rows while they are few, as a decoder's are. They then need no reader, no staging
// and no event. The used part is the compute queue's until that is empty.
struct RowBuffer {
  std::array<uint8_t, (16 << 10) + kRowChecksumBytes> bytes;
  size_t used_bytes = 0;
};

// These queue the inputs, and the table rows that one of them names.
void copy_in(Lock& lock, const Run& run, Queue& queue, Streamer& streamer);
void look_up(Lock& lock, const Run& run, const Lookup& lookup, Queue& queue, Streamer& streamer,
             RowBuffer& buffer);

// Copying to memory that was never used is mostly page faults, which a run can take while it waits
// for the flash. Each call takes the next few, and changes no byte.
bool has_unready_outputs(Run& run);
void make_outputs_ready(Lock& lock, Run& run);

// Waits for the launches, checks the guards, and fills the caller's outputs and their shapes.
void copy_out(Lock& lock, Run& run, Queue& queue, Streamer& streamer);

}  // namespace flashmem
