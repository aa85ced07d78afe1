// Reader threads and their staging: moves pages from a package to slots, a chunk at a time.
//
// On the copy route a chunk is read into staging, and the device copies it once the slot is free.
// On the mapped route the reader waits for the slot, maps the chunk's part of it and reads there.
// If the slot is not ordinary memory, it reads into staging first and copies from that.
//
// Readers that would be idle read *early*: the next page into staging, while it has no slot yet.
#pragma once

#include <array>
#include <condition_variable>
#include <optional>
#include <thread>

#include "memory/chunk.h"
#include "memory/route.h"
#include "memory/staging.h"
#include "memory/trace.h"

namespace flashmem {

constexpr size_t kMaxReaders = kMaxStagingChunks / 2;

// Work other than pages that needs staging, in pieces that may run at the same time.
class Job {
 public:
  // Called without the lock. Returns how many bytes of the package it read.
  virtual uint64_t run(size_t piece, Staging& staging, size_t lane) = 0;

 protected:
  ~Job() = default;
};

// Methods are called with the engine's mutex held and, unless const, with the turn.
class Streamer {
 public:
  // `progress` is notified when a page or a job completes.
  Streamer(Device& device, const Route& route, Ledger& ledger, std::mutex& mutex,
           std::condition_variable& progress, size_t readers, uint64_t bytes_per_second);
  // Called without the mutex, once no slot is loading.
  ~Streamer();

  size_t readers() const { return readers_; }
  uint64_t staging_chunks() const { return chunk_count_; }
  uint64_t chunk_bytes() const { return chunk_bytes_; }
  uint64_t staging_bytes() const { return chunk_count_ * chunk_bytes_; }
  // What a job may use of a chunk.
  uint64_t payload_bytes() const { return chunk_bytes_ - 2 * kBlockBytes; }
  uint64_t bytes_read() const { return bytes_read_; }
  uint64_t bytes_mapped() const { return bytes_mapped_; }

  // Frees before it charges. Pages still loading must fit the new size.
  void resize_staging(Lock& lock, uint64_t chunks, uint64_t chunk_bytes);
  // Makes the chunks that no reader has needed yet, so that a later run does not.
  void complete_staging();

  // Starts loading a page into a slot that is not loading. The lowest `needed_at` is read first.
  void load(Slot& slot, Model& model, uint32_t page, uint64_t needed_at);
  // Names the page that is loaded next, unless one is named. Its load takes over what has been
  // read.
  void expect(Model& model, uint32_t page);
  // Returns once nothing is read for a page that has no slot.
  void expect_nothing(Lock& lock);
  // Gives a queued slot another place in that order.
  void hasten(Slot& slot, uint64_t needed_at);
  // Returns once no reader touches the slot. It then holds no page.
  void vacate(Lock& lock, Slot& slot);

  // Runs a job's pieces, ahead of any page, on the readers and on this thread.
  void share(Lock& lock, Job& job, size_t pieces, Model& model);

  // Counts a read that began at `start` and needed no staging, and waits out a slowed flash.
  void count_read(Lock& lock, Model& model, uint64_t size_bytes, Clock::time_point start);

  // Null stops tracing. The transfer queue must be timing while there is a trace.
  void set_trace(Lock& lock, Trace* trace);

 private:
  struct Batch {
    Job& job;
    Model& model;
    size_t pieces;
    size_t next = 0;
    size_t active = 0;
    std::exception_ptr error = nullptr;
  };

  struct Expected {
    Model* model = nullptr;
    uint32_t page = 0;
    uint32_t next_chunk = 0;
  };
  enum class Work : uint8_t { kNone, kDeliver, kPiece, kChunk, kEarly };

  Work next_work();
  void pass_on();
  Staging* find_deliverable();
  void serve(size_t lane);
  void stop();
  Staging* find_staging();
  void allocate(Bank& bank) const;
  void prepare(Staging& staging) const;
  void give_back(Staging& staging);
  void pause(Lock& lock);
  void resume();
  void enqueue(Slot& slot, uint64_t needed_at);
  void dequeue(Slot& slot);
  void run_piece(Lock& lock, Staging& staging, size_t lane);
  void run_chunk(Lock& lock, Staging& staging, size_t lane);
  void read_early(Lock& lock, Staging& staging, size_t lane);
  void deliver(Lock& lock, Staging& staging);
  // Runs `move` without the lock, as one of the slot's readers. It sets its upload's value.
  template <typename Move>
  void fill(Lock& lock, Slot& slot, const Chunk& chunk, const Move& move);
  Clock::time_point book_flash(Clock::time_point start, uint64_t size_bytes);

  // These are called without the lock.
  template <typename Predicate>
  bool account(const Chunk& chunk, Clock::time_point start, size_t lane,
               const Predicate& is_unwanted);
  void copy_to(Slot& slot, const Chunk& chunk, Staging& staging, const uint8_t* data,
               uint64_t& ready);
  template <typename Write>
  void write_mapped(Slot& slot, const Chunk& chunk, uint64_t& ready, const Write& write);
  flashmem_slot_route route_to(Slot& slot) const;
  const Memory& memory_of(Slot& slot) const;

  Device& device_;
  const Route& route_;
  Ledger& ledger_;
  std::mutex& mutex_;
  std::condition_variable& progress_;
  const size_t readers_;
  const uint64_t bytes_per_second_;

  // Among readers, one of these guards a slot's memory. A mutex each would outgrow its record.
  mutable std::array<std::mutex, 61> creation_;

  // Change only while paused, so that a thread with staging may read them.
  Trace* trace_ = nullptr;
  uint64_t chunk_count_ = 0;
  uint64_t chunk_bytes_ = 0;

  // Guarded by mutex_.
  std::array<std::optional<Staging>, 2 * kMaxReaders> staging_;
  std::array<Bank, 2 * kMaxReaders / kChunksPerBank> banks_;  // Destroyed before the charges are.
  Slot* first_queued_ = nullptr;
  Slot* last_queued_ = nullptr;
  Batch* batch_ = nullptr;
  Expected expected_;
  size_t early_chunks_ = 0;
  size_t taken_ = 0;
  uint64_t returns_ = 0;
  uint64_t bytes_read_ = 0;
  uint64_t bytes_mapped_ = 0;
  Clock::time_point flash_free_at_;
  bool paused_ = false;
  bool stopping_ = false;
  std::condition_variable work_;
  std::condition_variable cancelled_;

  std::array<std::thread, kMaxReaders> threads_;
};

}  // namespace flashmem
