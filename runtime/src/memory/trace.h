// Records what a traced run did, and when. Safe from any thread.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "device/device.h"

namespace flashmem {

class Trace {
 public:
  // The spans go to `all` if that is given, and otherwise to the options' array.
  Trace(const flashmem_run_options& options, std::vector<flashmem_span>* all)
      : options_(options), all_(all) {
    if (!all) *options.span_count = 0;
  }

  // Host work from `start` until now.
  void add(flashmem_span_kind kind, size_t lane, size_t index, uint64_t size_bytes,
           Clock::time_point start) {
    const std::lock_guard lock(mutex_);
    if (flashmem_span* span = append(kind, lane, index, size_bytes)) {
      place(*span, {start, Clock::now()});
    }
  }

  // From the command that signals `first` to that which signals `value`, on a queue that is timing.
  void add(flashmem_span_kind kind, size_t index, uint64_t size_bytes, Queue& queue, uint64_t first,
           uint64_t value) {
    const std::lock_guard lock(mutex_);
    if (const flashmem_span* span = append(kind, 0, index, size_bytes)) {
      commands_.push_back({static_cast<size_t>(span - spans()), &queue, first, value});
    }
  }

  // Waits for the commands, and moves their spans to where the device ran them. A command starts
  // no sooner than the one ahead of it in its queue ended, even if the driver's times overlap.
  void resolve() {
    const std::lock_guard lock(mutex_);
    std::sort(commands_.begin(), commands_.end(), [](const Command& a, const Command& b) {
      return std::tie(a.queue, a.value) < std::tie(b.queue, b.value);
    });
    const Queue* last_queue = nullptr;
    Clock::time_point last_end;
    for (const auto& [span, queue, first, value] : commands_) {
      Queue::Times times = queue->times(value);
      if (first != value) times.start = queue->times(first).start;
      const auto start = queue == last_queue ? std::max(times.start, last_end) : times.start;
      last_queue = queue;
      last_end = start + (times.end - times.start);
      place(spans()[span], {start, last_end});
    }
    commands_.clear();
  }

 private:
  struct Command {
    size_t span;
    Queue* queue;
    uint64_t first, value;
  };

  static void place(flashmem_span& span, Queue::Times times) {
    span.start_ns = std::chrono::nanoseconds(times.start.time_since_epoch()).count();
    span.end_ns = std::chrono::nanoseconds(times.end.time_since_epoch()).count();
  }

  flashmem_span* spans() const { return all_ ? all_->data() : options_.spans; }

  flashmem_span* append(flashmem_span_kind kind, size_t lane, size_t index, uint64_t size_bytes) {
    const flashmem_span span{static_cast<uint16_t>(kind),
                             static_cast<uint16_t>(lane),
                             static_cast<uint32_t>(index),
                             size_bytes,
                             0,
                             0};
    if (all_) return &all_->emplace_back(span);
    const size_t number = (*options_.span_count)++;
    return number < options_.span_capacity ? &(options_.spans[number] = span) : nullptr;
  }

  std::mutex mutex_;  // Guards the spans, their count and commands_.
  const flashmem_run_options& options_;
  std::vector<flashmem_span>* all_;
  std::vector<Command> commands_;
};

}  // namespace flashmem
