#include "device/opencl/queue.h"

namespace flashmem::cl {
namespace {

std::chrono::nanoseconds time_of(Object event, Uint what) {
  return std::chrono::nanoseconds(query<int64_t, &Api::GetEventProfilingInfo>(event, what));
}

}  // namespace

ClQueue::ClQueue(Shared& shared, Timeline& own, Timeline& other)
    : shared_(shared), own_(own), other_(other), plain_(make_queue(0)), current_(plain_.get()) {
  shared.queues[shared.queues[0] ? 1 : 0] = this;
}

ClQueue::QueueHandle ClQueue::make_queue(Bits properties) const {
  const Bits low[] = {kQueueProperties, properties, kQueuePriority, kLowQueuePriority, 0};
  return QueueHandle(shared_.has_low_priority
                         ? create<&Api::CreateCommandQueueWithProperties>(
                               "create a queue", shared_.context, shared_.device, &low[0])
                         : create<&Api::CreateCommandQueue>("create a queue", shared_.context,
                                                            shared_.device, properties));
}

void ClQueue::reach(uint64_t value) noexcept {
  for (uint64_t next = own_.first_pending(); shared_.watches_launches && next <= value; ++next) {
    const Timeline::Loan loan(own_, next);
    if (loan.count() == 0) continue;
    Int status = 0;
    const Int code =
        call<&Api::GetEventInfo>(*loan.list(), kEventStatus, sizeof status, &status, nullptr);
    if (code != 0 || status < 0) shared_.killed = code != 0 ? code : status;
  }
  own_.reach(value);
}

template <auto Enqueue, typename... Arguments>
uint64_t ClQueue::enqueue(const char* action, uint64_t after, bool signals,
                          Arguments... arguments) {
  const Lock lock(order_);
  Object queue = current_;
  const bool is_timed = signals && queue != plain_.get();
  if (is_timed) {  // First, since nothing may fail once the command is queued.
    timed_.resize(own_.last() + 2 - first_timed_);
    timed_.back().queued = Clock::now();
  }
  Object event = nullptr;
  {
    const Timeline::Loan gate(other_, after > awaited_ ? after : 0);
    check(call<Enqueue>(queue, arguments..., gate.count(), gate.list(), signals ? &event : nullptr),
          action);
  }
  awaited_ = std::max(awaited_, after);
  if (is_timed && call<&Api::RetainEvent>(event) == 0) timed_.back().event.reset(event);
  return signals ? own_.append(Event(event)) : 0;
}

uint64_t ClQueue::dispatch(const Dispatch& dispatch, uint64_t after, bool signals) {
  Object kernel = static_cast<const ClFunction*>(dispatch.function)->get();
  shared_.arguments.set(dispatch);
  const size_t group_size = dispatch.group_size;
  const size_t items = dispatch.groups * group_size;
  const size_t skipped = dispatch.first_group * group_size;
  if (shared_.watches_launches && own_.is_full()) wait(own_.first_pending());
  return enqueue<&Api::EnqueueNDRangeKernel>(
      "launch a kernel", after, signals || shared_.watches_launches, kernel, 1,
      skipped != 0 ? &skipped : nullptr, &items, &group_size);
}

uint64_t ClQueue::upload(const Memory& to, uint64_t offset, uint64_t size_bytes,
                         const HostMemory& /*host*/, const uint8_t* data, uint64_t after) {
  const ClMemory& memory = ClMemory::of(to);
  if (!memory.image) {
    return enqueue<&Api::EnqueueWriteBuffer>("upload to a buffer", after, true, memory.get(), 0,
                                             offset, size_bytes, data);
  }
  const uint64_t row = row_bytes(memory.format, memory.width_texels);
  const std::array<size_t, 3> origin{0, static_cast<size_t>(offset / row), 0};
  const std::array<size_t, 3> region{memory.width_texels, static_cast<size_t>(size_bytes / row), 1};
  return enqueue<&Api::EnqueueWriteImage>("upload to an image", after, true, memory.get(), 0,
                                          origin.data(), region.data(), 0, 0, data);
}

// It takes no timeline value, and so not the lock that orders them. Readers that queued on that
// lock made GPT-2's 25 MB of logits take twice as long on NVIDIA.
void ClQueue::download(const Memory& from, uint64_t offset, uint64_t size_bytes,
                       const HostMemory& /*host*/, uint8_t* data) {
  Object raw = nullptr;
  check(call<&Api::EnqueueReadBuffer>(current_.load(), ClMemory::of(from).get(), 0, offset,
                                      size_bytes, data, 0, nullptr, &raw),
        "read a buffer");
  const Event done(raw);
  const Int code = call<&Api::WaitForEvents>(1, &raw);
  if (code != 0) settle_event(raw);
  check(code, "complete a command");
}

void ClQueue::write(const Memory& to, uint64_t offset, uint64_t size_bytes, const void* data) {
  enqueue<&Api::EnqueueWriteBuffer>("write a buffer", 0, false, ClMemory::of(to).get(), 0, offset,
                                    size_bytes, data);
}

void ClQueue::read(const Memory& from, uint64_t offset, uint64_t size_bytes, void* data) {
  enqueue<&Api::EnqueueReadBuffer>("read a buffer", 0, false, ClMemory::of(from).get(), 0, offset,
                                   size_bytes, data);
}

void ClQueue::zero(const Memory& buffer, uint64_t size_bytes) {
  const uint8_t pattern = 0;
  enqueue<&Api::EnqueueFillBuffer>("clear a buffer", 0, false, ClMemory::of(buffer).get(), &pattern,
                                   1, 0, size_bytes);
}

uint8_t* ClQueue::map_for(Bits access, const Memory& memory, uint64_t offset, uint64_t size_bytes) {
  return static_cast<uint8_t*>(create<&Api::EnqueueMapBuffer>(
      "map a buffer", current_.load(), ClMemory::of(memory).buffer.get(), 1, access, offset,
      size_bytes, 0, nullptr, nullptr));
}

uint64_t ClQueue::unmap(const Memory& memory, uint8_t* data) {
  if (ClMemory::of(memory).imported()) return 0;
  return enqueue<&Api::EnqueueUnmapMemObject>("unmap a buffer", 0, true,
                                              ClMemory::of(memory).buffer.get(), data);
}

void ClQueue::abandon(const Memory& memory, uint8_t* data) noexcept {
  if (ClMemory::of(memory).imported()) return;
  Object event = nullptr;
  call<&Api::EnqueueUnmapMemObject>(current_.load(), ClMemory::of(memory).buffer.get(), data, 0,
                                    nullptr, &event);
  settle_event(Event(event).get());
}

void ClQueue::flush() { check(call<&Api::Flush>(current_.load()), "submit commands"); }

void ClQueue::wait(uint64_t value) {
  const Timeline::Loan loan(own_, value);
  if (loan.count() == 0) return;
  check(call<&Api::WaitForEvents>(1, loan.list()), "complete a command");
  reach(loan.value());
}

void ClQueue::settle(uint64_t value) noexcept {
  const Timeline::Loan loan(own_, value);
  if (loan.count() == 0) return;
  settle_event(*loan.list());
  reach(loan.value());
}

// The last value is read first: if the queue changes after that, it was settled for the change.
void ClQueue::finish() {
  const uint64_t last = own_.last();
  check(call<&Api::Finish>(current_.load()), "complete its commands");
  reach(last);
  if (const Int status = shared_.killed.exchange(0)) {
    fail(FLASHMEM_DEVICE_ERROR,
         "the OpenCL driver ended a command early (status %d), as it does one that runs too long; "
         "try again, or compile for this device's target or with a smaller page size",
         status);
  }
}

void ClQueue::settle() noexcept {
  const uint64_t last = own_.last();
  if (call<&Api::Finish>(current_.load()) != 0) call<&Api::Finish>(current_.load());
  reach(last);
}

void ClQueue::start_timing() {
  const Lock lock(order_);
  if (!profiling_) profiling_ = make_queue(kProfilingQueue);
  settle();  // Commands must stay in one order.
  first_timed_ = own_.last() + 1;
  bounded_ = 0;
  shared_.origin = Clock::time_point::min();
  current_ = profiling_.get();
}

void ClQueue::stop_timing() noexcept {
  const Lock lock(order_);
  settle();
  current_ = plain_.get();
  timed_ = std::vector<Timed>();
}

void ClQueue::bound_origin() {
  const Lock lock(order_);
  for (; bounded_ < timed_.size(); ++bounded_) {
    const Timed& timed = timed_[bounded_];
    Object event = timed.event.get();
    if (!event) continue;  // It could not be queued.
    check(call<&Api::WaitForEvents>(1, &event), "complete a command");
    shared_.origin = std::max(shared_.origin, timed.queued - time_of(event, kQueuedTime));
  }
}

Queue::Times ClQueue::times(uint64_t value) {
  for (ClQueue* queue : shared_.queues) queue->bound_origin();
  const Lock lock(order_);
  Object event = timed_[value - first_timed_].event.get();
  return {shared_.origin + time_of(event, kStartTime), shared_.origin + time_of(event, kEndTime)};
}

}  // namespace flashmem::cl
