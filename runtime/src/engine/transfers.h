// What a run moves between the caller, the package's tables and its arena.
#pragma once

#include "engine/run.h"
#include "memory/streamer.h"

namespace flashmem {

// These queue the inputs, and the table rows that one of them names.
void copy_in(Lock& lock, const Run& run, Queue& queue);
void look_up(Lock& lock, const Run& run, const Lookup& lookup, Queue& queue, Streamer& streamer);

// Copying to memory that was never used is mostly page faults, which a run can take while it waits
// for the flash. Each call takes the next few, and changes no byte.
bool has_unready_outputs(Run& run);
void make_outputs_ready(Lock& lock, Run& run);

// Waits for the launches, checks the guards, and fills the caller's outputs and their shapes.
void copy_out(Lock& lock, Run& run, Queue& queue, Streamer& streamer);

}  // namespace flashmem
