// A queue of the device layer: commands gather in a list, and a flush submits them as a batch.
//
// Each batch ends at a timeline value of its own, and has a fence for the host to wait on. On two
// Vulkan queues, timeline semaphores carry those values across. On one, the order of submission and
// the barrier that starts each batch are enough.
#pragma once

#include <exception>

#include "device/vulkan/commands.h"

namespace flashmem::vk {

// Ordinary memory is copied through a buffer of this size.
constexpr uint64_t kBounceBytes = 768 << 10;

struct HostStorage final : HostMemory {
  explicit HostStorage(std::unique_ptr<Storage> own) : storage(std::move(own)) {}
  uint8_t* data() const override { return storage->data; }

  const std::unique_ptr<Storage> storage;
};

class Stream final : public Queue {
 public:
  // What the two streams have in common.
  struct Pair {
    std::mutex submitting;  // Needed where they share a Vulkan queue.
    std::array<Stream*, 2> streams{};
    // The host's time less the device's, as the latest bound that a timed batch has given.
    std::atomic<int64_t> clock_offset_ns{0};
  };

  // The stream with a `bounce` buffer is the compute queue. Only it can dispatch, write and read.
  // The other has submitted each command by the time that it returns.
  Stream(const Context& context, Pair& pair, const Storage* bounce);
  ~Stream() override { settle(); }

  uint64_t dispatch(const Dispatch& dispatch, uint64_t after, bool signals) override;
  uint64_t upload(const Memory& to, uint64_t offset, uint64_t size_bytes, const HostMemory& host,
                  const uint8_t* data, uint64_t after) override;
  void download(const Memory& from, uint64_t offset, uint64_t size_bytes, const HostMemory& host,
                uint8_t* data) override;
  void write(const Memory& to, uint64_t offset, uint64_t size_bytes, const void* data) override;
  void read(const Memory& from, uint64_t offset, uint64_t size_bytes, void* data) override;
  void zero(const Memory& buffer, uint64_t size_bytes) override;
  // Makes a new image ready for any use.
  uint64_t lay_out(const Storage& image) { return submit({Command::kLayOut, 0, &image}, 0); }

  uint8_t* map(const Memory& memory, uint64_t offset, uint64_t /*size_bytes*/) override {
    return Storage::of(memory).data + offset;
  }
  // The next submission sees what the host wrote.
  uint64_t unmap(const Memory& /*memory*/, uint8_t* /*data*/) override { return 0; }
  void abandon(const Memory& /*memory*/, uint8_t* /*data*/) noexcept override {}

  void flush() override;
  void wait(uint64_t value) override;
  void finish() override;
  void settle(uint64_t value) noexcept override;
  void settle() noexcept override;

  void start_timing() override;
  void stop_timing() noexcept override;
  Times times(uint64_t value) override;

 private:
  static constexpr uint32_t kBatches = 24;

  struct Batch {
    Dispatchable buffer = nullptr;
    Handle descriptors, fence;
    uint64_t digest = 0;  // Of what it has recorded, or 0 if that cannot be submitted again.
    uint64_t value = 0;
    bool is_fenced = false;            // Its fence has been submitted since its reset.
    std::atomic<uint32_t> waiters{0};  // On that fence, without the mutex.
    uint32_t timed = 0;                // Commands whose times have yet to be collected.
    Clock::time_point submitted;
  };
  struct Delivery {
    void* to;
    uint32_t offset, size_bytes;
  };

  // A command to be submitted, on the stack of a thread that waits for the mutex.
  struct Request {
    Command command;
    uint64_t after;
    Request* next;
    uint64_t value = 0;  // Guarded by the mutex, like the error. One is set once it is served.
    std::exception_ptr error = nullptr;
  };

  // These are called with the mutex.
  void serve_requests() noexcept;
  uint64_t add(const Command& command, const Dispatch* dispatch, uint64_t after);
  void flush_list();
  Batch& take_batch(uint64_t digest);
  Result await(Batch& batch, bool is_urgent = false);
  void collect_times(Batch& batch);
  uint32_t first_query(const Batch& batch) const;

  // Adds a command and flushes, or fails and does neither.
  uint64_t submit(const Command& command, uint64_t after);
  // For a value that has been flushed.
  Result await(uint64_t value, bool is_urgent = false) noexcept;
  // Room in the bounce buffer, which may first finish the queue.
  uint64_t claim(uint64_t size_bytes);
  Stream& other() const { return *pair_.streams[bounce_ ? 1 : 0]; }

  const Context& context_;
  Pair& pair_;
  const Storage* const bounce_;
  Dispatchable queue_ = nullptr;
  Handle pool_, semaphore_;
  std::atomic<uint64_t> reached_{0};
  std::atomic<Request*> requests_{nullptr};

  // These belong to the thread that dispatches.
  uint64_t claimed_bytes_ = 0;
  std::array<Delivery, 32> deliveries_{};
  size_t delivery_count_ = 0;

  std::mutex mutex_;  // Guards every field below.
  CommandList list_;
  std::array<Batch, kBatches> batches_;
  uint64_t last_ = 0;
  uint64_t flushed_ = 0;
  uint64_t discards_ = 0;  // Of lists with downloads in them.
  uint64_t awaited_ = 0;   // Of the other stream.
  Handle queries_;         // Only while timing.
  uint64_t first_timed_ = 0;
  std::vector<std::array<int64_t, 2>> timed_ns_;  // By value, from that one, on the device's clock.
};

}  // namespace flashmem::vk
