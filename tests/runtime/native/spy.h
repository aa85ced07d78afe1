// Controls and counters of the forwarding OpenCL library. tests/runtime/spy.py mirrors them.
#pragma once

#include <atomic>
#include <cstdint>

struct SpyState {
  std::atomic<int64_t> device_bytes;  // Buffers and images that have not been released.
  std::atomic<int64_t> peak_bytes;
  std::atomic<int64_t> allocations;
  std::atomic<int64_t> objects;  // References of every kind that have not been released.
  std::atomic<int64_t> calls;    // Calls that can fail.
  std::atomic<int64_t> launches;
  std::atomic<int64_t> launch_events;  // Launches that asked for an event.
  std::atomic<int64_t> most_queued;    // The most launches queued and not yet waited for.
  std::atomic<int64_t> source_builds;
  std::atomic<int64_t> copied_bytes;  // Written to read-only buffers and to images, by a command.
  std::atomic<int64_t> refusals;      // Calls that broke a rule of the phone.
  std::atomic<int64_t> arguments;     // Calls that set a kernel's argument.
  std::atomic<int64_t> flushes;
  std::atomic<int64_t> waits;  // For an event or a whole queue.

  std::atomic<int64_t> fail_at;           // The value of `calls` that fails; 0 for none.
  std::atomic<int64_t> stay_failed;       // Every later call fails too, as on a lost device.
  std::atomic<int64_t> upload_delay_us;   // Each write starts up to this much later,
  std::atomic<int64_t> launch_delay_us;   // and each launch, without blocking the caller.
  std::atomic<int64_t> poison;            // Fills new memory, and a slot that is being reused.
  std::atomic<int64_t> max_image_height;  // Reported instead of the device's, unless 0.
  std::atomic<int64_t> max_kernel_group_size;
  std::atomic<int64_t> phone;         // 1: Adreno, 2: Mali. Starts as FLASHMEM_SPY_PHONE names it.
  std::atomic<int64_t> pitch_texels;  // Instead of the phone's, unless 0. Or FLASHMEM_SPY_PITCH.
  std::atomic<int64_t> refuse_views;  // The phone lists images over buffers, and makes none.
  std::atomic<int64_t> as_nvidia;     // The platform takes that name.
  std::atomic<int64_t>
      kill_at;  // The value of `launches` that does not run, and whose event says so.
  std::atomic<int64_t> imports;         // The driver can import ordinary memory.
  std::atomic<int64_t> version;         // Ends the phone's version.
  std::atomic<int64_t> stale_binaries;  // They build, and have no kernels.
  std::atomic<int64_t> low_priorities;  // Counts the contexts and queues that ask for one.
  std::atomic<void (*)()> on_allocation;
};

extern "C" SpyState* spy_state();
