#include "memory/streamer.h"

#include <cstring>

#include "base/checksum.h"

namespace flashmem {
namespace {

// A range of a slot, open to the host until it is unmapped.
class MappedRange {
 public:
  MappedRange(Queue& queue, const Memory& memory, uint64_t offset, uint64_t size_bytes)
      : queue_(queue), memory_(memory), data_(queue.map(memory, offset, size_bytes)) {}
  MappedRange(const MappedRange&) = delete;
  MappedRange& operator=(const MappedRange&) = delete;
  ~MappedRange() {
    if (data_) queue_.abandon(memory_, data_);
  }
  uint8_t* data() const { return data_; }
  uint64_t unmap() {
    const uint64_t value = queue_.unmap(memory_, data_);
    data_ = nullptr;
    return value;
  }

 private:
  Queue& queue_;
  const Memory& memory_;
  uint8_t* data_;
};

}  // namespace

Streamer::Streamer(Device& device, const Route& route, Ledger& ledger, std::mutex& mutex,
                   std::condition_variable& progress, size_t readers, uint64_t bytes_per_second)
    : device_(device),
      route_(route),
      ledger_(ledger),
      mutex_(mutex),
      progress_(progress),
      readers_(readers),
      bytes_per_second_(bytes_per_second) {
  try {
    for (size_t i = 0; i < readers; ++i) threads_[i] = std::thread([this, i] { serve(i + 1); });
  } catch (...) {
    stop();
    throw;
  }
}

Streamer::~Streamer() {
  stop();
  device_.transfer().settle();
}

void Streamer::stop() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  for (std::thread& thread : threads_) {
    if (thread.joinable()) thread.join();
  }
}

void Streamer::pause(Lock& lock) {
  paused_ = true;
  progress_.wait(lock, [&] { return taken_ == 0; });
}

// Readers need the mutex, so they see nothing of what the caller does before it releases that.
void Streamer::resume() {
  paused_ = false;
  if (first_queued_) work_.notify_all();
}

void Streamer::resize_staging(Lock& lock, uint64_t chunks, uint64_t chunk_bytes) {
  if (chunks == chunk_count_ && chunk_bytes == chunk_bytes_) return;
  pause(lock);
  resume();
  // A bank is made again if its size changes.
  const uint64_t shared = chunk_bytes == chunk_bytes_ ? std::min(chunks, chunk_count_) : 0;
  const uint64_t kept = shared - shared % kChunksPerBank;
  for (size_t i = kept; i < chunk_count_; ++i) staging_[i]->settle();
  for (size_t i = kept / kChunksPerBank; i < banks_.size(); ++i) {
    banks_[i].memory.reset();
    banks_[i].chunks = 0;
  }
  while (chunk_count_ > kept) staging_[--chunk_count_].reset();
  chunk_bytes_ = chunk_bytes;
  for (; chunk_count_ < chunks; ++chunk_count_) {
    Staging& staging = staging_[chunk_count_].emplace();
    staging.charge = Charge(ledger_, chunk_bytes);
    staging.bank = &banks_[chunk_count_ / kChunksPerBank];
    staging.offset = staging.bank->chunks++ * chunk_bytes;
  }
}

void Streamer::allocate(Bank& bank) const {
  const std::lock_guard creating(bank.creation);
  if (!bank.memory && bank.chunks != 0)
    bank.memory = device_.make_host_memory(bank.chunks * chunk_bytes_);
}

void Streamer::complete_staging() {
  for (Bank& bank : banks_) allocate(bank);
}

void Streamer::set_trace(Lock& lock, Trace* trace) {
  if (trace == trace_) return;
  pause(lock);
  resume();
  trace_ = trace;
}

void Streamer::load(Slot& slot, uint64_t needed_at) {
  slot.cancelled = false;
  slot.next_chunk = 0;
  slot.error = nullptr;
  enqueue(slot, needed_at);
}

void Streamer::hasten(Slot& slot, uint64_t needed_at) {
  dequeue(slot);
  enqueue(slot, needed_at);
}

void Streamer::enqueue(Slot& slot, uint64_t needed_at) {
  slot.queued = true;
  slot.needed_at = needed_at;
  const bool is_last = last_queued_ && last_queued_->needed_at <= needed_at;
  Slot** link = is_last ? &last_queued_->next_queued : &first_queued_;
  while (*link && (*link)->needed_at <= needed_at) link = &(*link)->next_queued;
  slot.next_queued = std::exchange(*link, &slot);
  if (!slot.next_queued) last_queued_ = &slot;
  work_.notify_one();
}

void Streamer::dequeue(Slot& slot) {
  if (!slot.queued) return;
  slot.queued = false;
  Slot* before = nullptr;
  for (Slot* at = first_queued_; at != &slot; at = at->next_queued) before = at;
  (before ? before->next_queued : first_queued_) = slot.next_queued;
  if (last_queued_ == &slot) last_queued_ = before;
}

void Streamer::cancel(Lock& lock, Slot& slot) {
  if (!slot.loading()) return;
  dequeue(slot);
  slot.cancelled = true;
  cancelled_.notify_all();
  progress_.wait(lock, [&] { return slot.readers == 0; });
}

// The chunk that was returned first is the likeliest to have been copied from by now.
Staging* Streamer::find_staging() {
  Staging* oldest = nullptr;
  for (size_t i = 0; i < chunk_count_; ++i) {
    Staging& staging = *staging_[i];
    if (!staging.taken && (!oldest || staging.returned_at < oldest->returned_at)) oldest = &staging;
  }
  if (oldest) {
    oldest->taken = true;
    ++taken_;
  }
  return oldest;
}

void Streamer::prepare(Staging& staging) const {
  allocate(*staging.bank);
  try {
    if (staging.busy_on) staging.busy_on->wait(staging.busy_until);
  } catch (...) {
    staging.settle();
    throw;
  }
  staging.busy_on = nullptr;
}

void Streamer::give_back(Staging& staging) {
  staging.taken = false;
  staging.returned_at = ++returns_;
  if (--taken_ == 0 && paused_) progress_.notify_all();
}

void Streamer::serve(size_t lane) {
  Lock lock(mutex_);
  const auto has_piece = [&] { return batch_ && batch_->next < batch_->pieces; };
  const auto has_work = [&] {
    return !paused_ && taken_ < chunk_count_ && (has_piece() || first_queued_);
  };
  for (;;) {
    work_.wait(lock, [&] { return stopping_ || has_work(); });
    if (stopping_) return;
    Staging& staging = *find_staging();
    if (has_piece()) {
      run_piece(lock, staging, lane);
    } else {
      run_chunk(lock, staging, lane);
    }
    give_back(staging);
  }
}

void Streamer::share(Lock& lock, Job& job, size_t pieces, Model& model) {
  Batch batch{job, model, pieces};
  batch_ = &batch;
  while (batch.next < batch.pieces) {
    Staging* staging = find_staging();
    if (!staging) break;  // Readers hold every chunk, and turn to the batch next.
    run_piece(lock, *staging, 0);
    give_back(*staging);
  }
  if (first_queued_) work_.notify_one();
  progress_.wait(lock, [&] { return batch.next == batch.pieces && batch.active == 0; });
  batch_ = nullptr;
  if (batch.error) std::rethrow_exception(batch.error);
}

// When a flash of the chosen rate would finish this read. Idle time earns no credit.
Clock::time_point Streamer::book_flash(Clock::time_point start, uint64_t size_bytes) {
  const std::chrono::nanoseconds duration(size_bytes * 1'000'000'000 / bytes_per_second_);
  return flash_free_at_ = std::max(flash_free_at_, start) + duration;
}

void Streamer::count_read(Lock& lock, Model& model, uint64_t size_bytes, Clock::time_point start) {
  bytes_read_ += size_bytes;
  model.unreported_bytes += size_bytes;
  if (bytes_per_second_ != 0 && size_bytes != 0) {
    cancelled_.wait_until(lock, book_flash(start, size_bytes), [] { return false; });
  }
}

void Streamer::run_piece(Lock& lock, Staging& staging, size_t lane) {
  Batch& batch = *batch_;
  const size_t piece = batch.next++;
  ++batch.active;
  if (batch.next < batch.pieces) work_.notify_one();  // Each thread that finds work wakes another.
  try {
    const Clock::time_point start = Clock::now();
    uint64_t size_bytes = 0;
    {
      const Unlocked unlocked(lock);
      prepare(staging);
      size_bytes = batch.job.run(piece, staging, lane);
    }
    count_read(lock, batch.model, size_bytes, start);
  } catch (...) {
    if (!batch.error) batch.error = std::current_exception();
    batch.next = batch.pieces;
  }
  if (--batch.active == 0) progress_.notify_all();
}

void Streamer::run_chunk(Lock& lock, Staging& staging, size_t lane) {
  Slot& slot = *first_queued_;
  const Program& program = slot.model->package.program;
  const Page& page = program.pages[slot.page];
  const uint32_t chunk = slot.next_chunk++;
  ++slot.readers;
  if (slot.next_chunk == page.checksums.size()) dequeue(slot);
  if (first_queued_) work_.notify_one();
  const uint64_t offset = chunk * program.chunk_bytes;
  const uint64_t size_bytes = std::min(program.chunk_bytes, page.size_bytes - offset);
  const uint64_t file_offset = page.file_offset + offset;
  const uint64_t slot_offset = slot.offset_bytes() + offset;
  const Source& source = *slot.model->source;
  const uint64_t released = slot.released;
  Queue& queue = device_.transfer();
  uint64_t ready = 0;
  try {
    const Unlocked unlocked(lock);
    prepare(staging);
    std::optional<MappedRange> mapping;
    const auto map = [&] {
      // On this thread, because a map that waited in the queue would hold up every other unmap.
      device_.compute().wait(released);
      return mapping.emplace(queue, memory_of(slot), slot_offset, size_bytes).data();
    };
    auto route = FLASHMEM_SLOT_ROUTE_DEVICE_COPY;
    if (route_.maps(slot.slot_class)) {
      route = memory_of(slot).is_ordinary() ? FLASHMEM_SLOT_ROUTE_IN_PLACE
                                            : FLASHMEM_SLOT_ROUTE_HOST_COPY;
    }
    if (route == FLASHMEM_SLOT_ROUTE_IN_PLACE) map();
    const Clock::time_point start = Clock::now();
    if (mapping) source.stream_to(file_offset, size_bytes, mapping->data(), staging.data());
    const uint8_t* data =
        mapping ? mapping->data() : source.stream(file_offset, size_bytes, staging.data());
    if (checksum(data, size_bytes) != page.checksums[chunk]) {
      fail_damaged(source.name(), "a page fails its checksum at offset", file_offset);
    }
    if (account(slot, size_bytes, start, route)) {
      if (trace_) trace_->add(FLASHMEM_SPAN_READ, lane, slot.page, size_bytes, start);
      uint8_t* to = route == FLASHMEM_SLOT_ROUTE_HOST_COPY ? map() : nullptr;
      const Clock::time_point copy_start = Clock::now();
      if (to) std::memcpy(to, data, size_bytes);
      if (mapping) {
        ready = mapping->unmap();
      } else {
        ready = queue.upload(memory_of(slot), slot_offset, size_bytes, staging.memory(), data,
                             released);
        staging.occupy(queue, ready);
      }
      queue.flush();
      if (trace_ && mapping)
        trace_->add(FLASHMEM_SPAN_UPLOAD, 0, slot.page, size_bytes, copy_start);
      if (trace_ && !mapping)
        trace_->add(FLASHMEM_SPAN_UPLOAD, slot.page, size_bytes, queue, ready, ready);
    }
  } catch (...) {
    if (!slot.error) slot.error = std::current_exception();
    dequeue(slot);
  }
  slot.ready = std::max(slot.ready, ready);
  --slot.readers;
  if (!slot.loading()) progress_.notify_all();
}

// Counts a chunk that has been read, and waits out a slowed flash. False if it is no longer wanted.
bool Streamer::account(const Slot& slot, uint64_t size_bytes, Clock::time_point start,
                       flashmem_slot_route route) {
  Lock lock(mutex_);
  slot.model->read_route = slot.model->source->route();
  slot.model->slot_route = route;
  bytes_read_ += size_bytes;
  if (route != FLASHMEM_SLOT_ROUTE_DEVICE_COPY) bytes_mapped_ += size_bytes;
  slot.model->unreported_bytes += size_bytes;
  if (bytes_per_second_ != 0) {
    cancelled_.wait_until(lock, book_flash(start, size_bytes), [&] { return slot.cancelled; });
  }
  return !slot.cancelled;
}

const Memory& Streamer::memory_of(Slot& slot) const {
  const std::lock_guard creating(creation_[std::hash<Slot*>()(slot.slab) % creation_.size()]);
  std::unique_ptr<Memory>& memory = slot.slab->memory;
  SlotClass whole = slot.slot_class;
  whole.size_bytes *= slot.slab_slots;
  if (!memory) memory = route_.make_slot(whole);
  return *memory;
}

}  // namespace flashmem
