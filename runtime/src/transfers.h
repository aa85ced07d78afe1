// What a run moves between the caller, the package's tables and its arena.
#pragma once

#include "streamer.h"

namespace flashmem {

// Fails unless the run's buffers match its entry, and every index names a row.
void check_arguments(const Package& package, const flashmem_run_options& run);

// Element `index` of an integer input. A uint64 above INT64_MAX reads as INT64_MAX.
int64_t read_integer(const Tensor& tensor, const flashmem_buffer& buffer, uint64_t index);

// Queues the inputs and the table rows that they name.
void copy_in(Lock& lock, Request& request, const Queue& queue, Streamer& streamer);

// Copying to memory that was never used is mostly page faults, which a run can take while it waits
// for the flash. Each call takes the next few, and changes no byte.
bool has_unready_outputs(const Request& request);
void make_outputs_ready(Lock& lock, Request& request);

// Waits for the launches, checks the guards, and fills the caller's outputs.
void copy_out(Lock& lock, Request& request, const Queue& queue, Streamer& streamer);

}  // namespace flashmem
