// A queue of the device layer, on an in-order OpenCL command queue.
#pragma once

#include <array>
#include <atomic>

#include "device/opencl/arguments.h"
#include "device/opencl/timeline.h"

namespace flashmem::cl {

class ClQueue final : public Queue {
 public:
  // What a device's two queues have in common.
  struct Shared {
    Object context;
    Object device;
    bool has_low_priority;
    // A phone's driver kills a launch that takes too long, and only that launch's event says so.
    bool watches_launches;
    std::atomic<Int> killed{0};  // The status of such a command, until a finish() reports it.
    ArgumentCache arguments{};
    std::array<ClQueue*, 2> queues{};
    // The host's time less the device's, as the latest bound that a timed command has given. One
    // command's bound is too early if its thread lost its core while queuing it.
    Clock::time_point origin{};
  };

  // `other` is the timeline that a command's `after` belongs to.
  ClQueue(Shared& shared, Timeline& own, Timeline& other);

  uint64_t dispatch(const Dispatch& dispatch, uint64_t after, bool signals) override;
  uint64_t upload(const Memory& to, uint64_t offset, uint64_t size_bytes, const HostMemory& host,
                  const uint8_t* data, uint64_t after) override;
  void download(const Memory& from, uint64_t offset, uint64_t size_bytes, const HostMemory& host,
                uint8_t* data) override;
  void write(const Memory& to, uint64_t offset, uint64_t size_bytes, const void* data) override;
  void read(const Memory& from, uint64_t offset, uint64_t size_bytes, void* data) override;
  void zero(const Memory& buffer, uint64_t size_bytes) override;

  uint8_t* map(const Memory& memory, uint64_t offset, uint64_t size_bytes) override {
    uint8_t* imported = ClMemory::of(memory).imported();
    return imported ? imported + offset : map_for(kMapOverwrite, memory, offset, size_bytes);
  }
  uint8_t* map_for(Bits access, const Memory& memory, uint64_t offset, uint64_t size_bytes);
  uint64_t unmap(const Memory& memory, uint8_t* data) override;
  void abandon(const Memory& memory, uint8_t* data) noexcept override;

  void flush() override;
  void wait(uint64_t value) override;
  void finish() override;
  void settle(uint64_t value) noexcept override;
  void settle() noexcept override;

  void start_timing() override;
  void stop_timing() noexcept override;
  Times times(uint64_t value) override;

 private:
  using QueueHandle = Handle<&Api::ReleaseCommandQueue>;
  struct Timed {
    Clock::time_point queued;
    Event event;
  };

  QueueHandle make_queue(Bits properties) const;
  template <auto Enqueue, typename... Arguments>
  uint64_t enqueue(const char* action, uint64_t after, bool signals, Arguments... arguments);

  // Notes whether any command up to `value`, which has ended, was killed.
  void reach(uint64_t value) noexcept;
  // Waits for the timed commands, and lets each bound the origin.
  void bound_origin();

  Shared& shared_;
  Timeline& own_;
  Timeline& other_;
  const QueueHandle plain_;
  std::atomic<Object> current_;  // Changes under order_.

  std::mutex order_;       // Keeps values in the queue's order, and guards every field below.
  uint64_t awaited_ = 0;   // Of the other timeline. Later commands need not wait for it again.
  QueueHandle profiling_;  // Made on first use, because profiling slows every command.
  uint64_t first_timed_ = 0;
  std::vector<Timed> timed_;  // By value, from that one.
  size_t bounded_ = 0;        // How many of those have bounded the origin.
};

}  // namespace flashmem::cl
