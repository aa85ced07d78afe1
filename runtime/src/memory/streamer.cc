#include "memory/streamer.h"

#include <cstring>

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
  expect_nothing(lock);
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

void Streamer::load(Slot& slot, Model& model, uint32_t page, uint64_t needed_at) {
  if (slot.model) slot.model->slots[slot.page] = nullptr;
  slot.model = &model;
  slot.page = page;
  model.slots[page] = &slot;
  slot.cancelled = false;
  slot.next_chunk = 0;
  slot.error = nullptr;
  if (expected_.model == &model && expected_.page == page) {
    slot.next_chunk = std::exchange(expected_, {}).next_chunk;
    for (size_t i = 0; i < chunk_count_; ++i) {
      std::optional<EarlyChunk>& early = staging_[i]->early;
      if (!early || early->slot) continue;
      early->slot = &slot;
      ++slot.readers;
    }
  }
  const size_t chunks = model.package.program.pages[page].checksums.size();
  if (slot.next_chunk < chunks) enqueue(slot, needed_at);
  // Waking a thread takes a good part of a chunk's time, so these do not wait for each other.
  for (size_t i = std::min(chunks, readers_); i > 0; --i) work_.notify_one();
}

void Streamer::expect(Model& model, uint32_t page) {
  if (expected_.model) return;
  expected_ = {&model, page};
  pass_on();
}

void Streamer::expect_nothing(Lock& lock) {
  if (!std::exchange(expected_, {}).model) return;
  cancelled_.notify_all();
  for (size_t i = 0; i < chunk_count_; ++i) {
    Staging& staging = *staging_[i];
    if (!staging.early || staging.early->slot) continue;
    progress_.wait(lock, [&] { return staging.early->is_parked; });
    give_back(staging);
  }
  pass_on();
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
}

void Streamer::dequeue(Slot& slot) {
  if (!slot.queued) return;
  slot.queued = false;
  Slot* before = nullptr;
  for (Slot* at = first_queued_; at != &slot; at = at->next_queued) before = at;
  (before ? before->next_queued : first_queued_) = slot.next_queued;
  if (last_queued_ == &slot) last_queued_ = before;
}

void Streamer::vacate(Lock& lock, Slot& slot) {
  if (slot.loading()) {
    dequeue(slot);
    slot.cancelled = true;
    cancelled_.notify_all();
    progress_.wait(lock, [&] { return slot.readers == 0; });
  }
  if (slot.model) slot.model->slots[slot.page] = nullptr;
  slot.model = nullptr;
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
  if (std::exchange(staging.early, std::nullopt)) --early_chunks_;
  staging.returned_at = ++returns_;
  if (--taken_ == 0 && paused_) progress_.notify_all();
}

Staging* Streamer::find_deliverable() {
  for (size_t i = 0; early_chunks_ != 0 && i < chunk_count_; ++i) {
    const std::optional<EarlyChunk>& early = staging_[i]->early;
    if (early && early->is_parked && early->slot) return &*staging_[i];
  }
  return nullptr;
}

// One chunk of staging never waits for a slot, so whatever is needed sooner can still be read.
Streamer::Work Streamer::next_work() {
  if (find_deliverable()) return Work::kDeliver;
  if (paused_ || taken_ == chunk_count_) return Work::kNone;
  if (batch_ && batch_->next < batch_->pieces) return Work::kPiece;
  if (first_queued_) return Work::kChunk;
  const auto& [model, page, next_chunk] = expected_;
  const bool reads_early = model && early_chunks_ + 1 < chunk_count_ &&
                           next_chunk < model->package.program.pages[page].checksums.size();
  return reads_early ? Work::kEarly : Work::kNone;
}

// Each thread that finds work wakes another, if more is left.
void Streamer::pass_on() {
  if (next_work() != Work::kNone) work_.notify_one();
}

void Streamer::serve(size_t lane) {
  Lock lock(mutex_);
  for (Work work = Work::kNone;;) {
    work_.wait(lock, [&] { return stopping_ || (work = next_work()) != Work::kNone; });
    if (stopping_) return;
    Staging& staging = *(work == Work::kDeliver ? find_deliverable() : find_staging());
    if (work == Work::kDeliver) deliver(lock, staging);
    if (work == Work::kPiece) run_piece(lock, staging, lane);
    if (work == Work::kChunk) run_chunk(lock, staging, lane);
    work == Work::kEarly ? read_early(lock, staging, lane) : give_back(staging);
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
  pass_on();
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
  pass_on();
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

template <typename Move>
void Streamer::fill(Lock& lock, Slot& slot, const Chunk& chunk, const Move& move) {
  pass_on();
  uint64_t ready = 0;
  try {
    const flashmem_slot_route route = [&] {
      const Unlocked unlocked(lock);
      move(ready);
      return route_to(slot);
    }();
    slot.model->slot_route = route;
    if (route != FLASHMEM_SLOT_ROUTE_DEVICE_COPY) bytes_mapped_ += chunk.size_bytes();
  } catch (...) {
    if (!slot.error) slot.error = std::current_exception();
    dequeue(slot);
  }
  slot.ready = std::max(slot.ready, ready);
  --slot.readers;
  if (!slot.loading()) progress_.notify_all();
}

void Streamer::run_chunk(Lock& lock, Staging& staging, size_t lane) {
  Slot& slot = *first_queued_;
  const Chunk chunk(*slot.model, slot.page, slot.next_chunk++);
  ++slot.readers;
  if (chunk.is_last()) dequeue(slot);
  const auto is_cancelled = [&] { return slot.cancelled; };
  fill(lock, slot, chunk, [&](uint64_t& ready) {
    prepare(staging);
    if (route_to(slot) == FLASHMEM_SLOT_ROUTE_IN_PLACE) {
      return write_mapped(slot, chunk, ready, [&](uint8_t* to, Clock::time_point& start) {
        chunk.read_to(to, staging.data());
        const bool is_wanted = account(chunk, start, lane, is_cancelled);
        start = Clock::now();
        return is_wanted;
      });
    }
    const Clock::time_point start = Clock::now();
    const uint8_t* data = chunk.read(staging.data());
    if (account(chunk, start, lane, is_cancelled)) copy_to(slot, chunk, staging, data, ready);
  });
}

void Streamer::read_early(Lock& lock, Staging& staging, size_t lane) {
  EarlyChunk& early = staging.early.emplace(EarlyChunk{expected_.next_chunk++});
  ++early_chunks_;
  const Chunk chunk(*expected_.model, expected_.page, early.number);
  pass_on();
  try {
    const Unlocked unlocked(lock);
    prepare(staging);
    const Clock::time_point start = Clock::now();
    early.data = chunk.read(staging.data());
    account(chunk, start, lane,
            [&] { return early.slot ? early.slot->cancelled : !expected_.model; });
  } catch (...) {
    early.error = std::current_exception();
  }
  early.is_parked = true;
  if (!early.slot && !expected_.model) progress_.notify_all();
}

void Streamer::deliver(Lock& lock, Staging& staging) {
  EarlyChunk& early = *staging.early;
  Slot& slot = *early.slot;
  early.is_parked = false;
  const Chunk chunk(*slot.model, slot.page, early.number);
  fill(lock, slot, chunk, [&, is_wanted = !slot.cancelled](uint64_t& ready) {
    if (early.error) std::rethrow_exception(early.error);
    if (is_wanted) copy_to(slot, chunk, staging, early.data, ready);
  });
}

// Counts a chunk that has been read, and waits out a slowed flash. False if it is no longer wanted.
template <typename Predicate>
bool Streamer::account(const Chunk& chunk, Clock::time_point start, size_t lane,
                       const Predicate& is_unwanted) {
  const uint64_t size_bytes = chunk.size_bytes();
  {
    Lock lock(mutex_);
    chunk.model.read_route = chunk.model.source->route();
    chunk.model.unreported_bytes += size_bytes;
    bytes_read_ += size_bytes;
    if (bytes_per_second_ != 0) {
      cancelled_.wait_until(lock, book_flash(start, size_bytes), is_unwanted);
    }
    if (is_unwanted()) return false;
  }
  if (trace_) trace_->add(FLASHMEM_SPAN_READ, lane, chunk.page, size_bytes, start);
  return true;
}

void Streamer::copy_to(Slot& slot, const Chunk& chunk, Staging& staging, const uint8_t* data,
                       uint64_t& ready) {
  const uint64_t size_bytes = chunk.size_bytes();
  if (route_.maps(slot.slot_class)) {
    return write_mapped(slot, chunk, ready, [&](uint8_t* to, Clock::time_point& /*start*/) {
      std::memcpy(to, data, size_bytes);
      return true;
    });
  }
  Queue& queue = device_.transfer();
  ready = queue.upload(memory_of(slot), slot.offset_bytes() + chunk.offset_bytes(), size_bytes,
                       staging.memory(), data, slot.released);
  staging.occupy(queue, ready);
  queue.flush();
  if (trace_) trace_->add(FLASHMEM_SPAN_UPLOAD, slot.page, size_bytes, queue, ready, ready);
}

// `write` may move the start of what a trace calls the upload, and returns false to give up.
template <typename Write>
void Streamer::write_mapped(Slot& slot, const Chunk& chunk, uint64_t& ready, const Write& write) {
  // On this thread, because a map that waited in the queue would hold up every other unmap.
  device_.compute().wait(slot.released);
  Queue& queue = device_.transfer();
  MappedRange mapping(queue, memory_of(slot), slot.offset_bytes() + chunk.offset_bytes(),
                      chunk.size_bytes());
  Clock::time_point start = Clock::now();
  if (!write(mapping.data(), start)) return;
  ready = mapping.unmap();
  queue.flush();
  if (trace_) trace_->add(FLASHMEM_SPAN_UPLOAD, 0, slot.page, chunk.size_bytes(), start);
}

flashmem_slot_route Streamer::route_to(Slot& slot) const {
  if (!route_.maps(slot.slot_class)) return FLASHMEM_SLOT_ROUTE_DEVICE_COPY;
  return memory_of(slot).is_ordinary() ? FLASHMEM_SLOT_ROUTE_IN_PLACE
                                       : FLASHMEM_SLOT_ROUTE_HOST_COPY;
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
