#include "device/vulkan/stream.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "base/error.h"

namespace flashmem::vk {
namespace {

// A buffer may be bound at a multiple of this, on any device.
constexpr uint64_t kBindingStepBytes = 256;
constexpr uint64_t kLargestTexelBytes = 16;
// Waking a thread takes as long as a tenth of a token. A phone's battery matters more than that.
constexpr std::chrono::milliseconds kSpinPeriod{5};

const Storage& storage_of(const HostMemory& host) {
  return *static_cast<const HostStorage&>(host).storage;
}

}  // namespace

Stream::Stream(const Context& context, Pair& pair, const Storage* bounce)
    : context_(context), pair_(pair), bounce_(bounce) {
  const Api& vk = context.vk;
  const auto [family, number] = bounce ? context.offer.compute : context.offer.transfer;
  pair.streams[bounce ? 0 : 1] = this;
  vk.GetDeviceQueue(context.device, family, number, &queue_);
  CommandPoolCreateInfo pool;
  pool.queueFamilyIndex = family;
  pool_ = context.make(vk.CreateCommandPool, pool, vk.DestroyCommandPool, "create a queue");
  if (context.has_two_queues()) {
    const SemaphoreTypeCreateInfo timeline;
    SemaphoreCreateInfo info;
    info.pNext = &timeline;
    semaphore_ = context.make(vk.CreateSemaphore, info, vk.DestroySemaphore, "create a queue");
  }
  constexpr DescriptorPoolSize kSizes[] = {{kDescriptorTypeStorageBuffer, kMostDescriptors},
                                           {kDescriptorTypeSampledImage, kMostDescriptors},
                                           {kDescriptorTypeUniformTexelBuffer, kMostDescriptors},
                                           {kDescriptorTypeStorageImage, kMostDescriptors}};
  DescriptorPoolCreateInfo descriptors;
  descriptors.maxSets = kMostCommands;
  descriptors.poolSizeCount = std::size(kSizes);
  descriptors.pPoolSizes = kSizes;
  CommandBufferAllocateInfo buffer;
  buffer.commandPool = pool_.get();
  for (Batch& batch : batches_) {
    check(vk.AllocateCommandBuffers(context.device, &buffer, &batch.buffer), "create a queue");
    batch.fence = context.make(vk.CreateFence, {}, vk.DestroyFence, "create a queue");
    if (!bounce) continue;
    batch.descriptors = context.make(vk.CreateDescriptorPool, descriptors, vk.DestroyDescriptorPool,
                                     "create a queue");
  }
}

// ---- Batches ----

uint64_t Stream::add(const Command& command, const Dispatch* dispatch, uint64_t after) {
  // A batch waits as a whole, which must not hold up the commands before this one.
  const bool must_wait = after > awaited_ && after > other().reached_;
  if (must_wait || !list_.has_room(dispatch)) flush_list();
  if (queries_.get()) timed_ns_.resize(last_ + 2 - first_timed_);
  if (must_wait) awaited_ = after;
  list_.add(command, dispatch);
  return command.signals ? ++last_ : 0;
}

// The one that has recorded this already, or else the oldest.
Stream::Batch& Stream::take_batch(uint64_t digest) {
  Batch* taken = &batches_.front();
  for (Batch& batch : batches_) {
    if (digest != 0 && batch.digest == digest && batch.value <= reached_) {
      taken = &batch;
      break;
    }
    if (batch.value < taken->value) taken = &batch;
  }
  if (!taken->is_fenced) return *taken;
  check(await(*taken), "complete a command");
  collect_times(*taken);
  while (taken->waiters != 0) std::this_thread::yield();
  check(context_.vk.ResetFences(context_.device, 1, &taken->fence.get()), "submit commands");
  taken->is_fenced = false;
  return *taken;
}

// After a failure the list is as it was, since it may hold another thread's commands.
void Stream::flush_list() {
  if (list_.empty()) return;
  const uint64_t digest = queries_.get() ? 0 : list_.digest();
  Batch& batch = take_batch(digest);
  if (digest == 0 || batch.digest != digest) {
    batch.digest = 0;
    const bool can_compute =
        bounce_ || context_.offer.transfer.first == context_.offer.compute.first;
    list_.record(context_, {batch.buffer, batch.descriptors.get(), queries_.get(),
                            first_query(batch), can_compute});
    batch.digest = digest;
  }
  const uint64_t value = last_ + 1;
  const Flags stages = kPipelineStageTransfer | (bounce_ ? kPipelineStageComputeShader : 0);
  TimelineSemaphoreSubmitInfo values;
  SubmitInfo info;
  info.pCommandBuffers = &batch.buffer;
  Lock submitting(pair_.submitting, std::defer_lock);
  if (context_.has_two_queues()) {
    info.pNext = &values;
    info.waitSemaphoreCount = values.waitSemaphoreValueCount = awaited_ > other().reached_ ? 1 : 0;
    info.pWaitSemaphores = &other().semaphore_.get();
    info.pWaitDstStageMask = &stages;
    values.pWaitSemaphoreValues = &awaited_;
    info.signalSemaphoreCount = values.signalSemaphoreValueCount = 1;
    info.pSignalSemaphores = &semaphore_.get();
    values.pSignalSemaphoreValues = &value;
  } else {
    submitting.lock();
  }
  batch.submitted = Clock::now();
  check(context_.vk.QueueSubmit(queue_, 1, &info, batch.fence.get()), "submit commands");
  batch.is_fenced = true;
  batch.timed = queries_.get() ? list_.signals() : 0;
  batch.value = flushed_ = last_ = value;
  list_.clear();
}

void Stream::flush() {
  if (!bounce_) return;
  const Lock lock(mutex_);
  flush_list();
}

// A submission costs more than a chunk's copy, so the first thread to get the mutex makes one for
// all that wait. They are few and wait for one value, so only the first `add` may flush.
void Stream::serve_requests() noexcept {
  Request* const first = requests_.exchange(nullptr);
  uint64_t after = 0;
  for (Request* each = first; each; each = each->next) after = std::max(after, each->after);
  Request* unadded = first;
  try {
    for (; unadded; unadded = unadded->next) unadded->value = add(unadded->command, nullptr, after);
    flush_list();
    for (Request* each = first; each; each = each->next) {
      if (!each->command.signals) each->value = last_;
    }
  } catch (...) {
    for (Request* each = first; each != unadded; each = each->next) {
      list_.drop_last();
      last_ -= each->command.signals;
    }
    for (Request* each = first; each; each = each->next) each->error = std::current_exception();
  }
}

uint64_t Stream::submit(const Command& command, uint64_t after) {
  Request own{command, after, requests_};
  while (!requests_.compare_exchange_weak(own.next, &own)) continue;
  const Lock lock(mutex_);
  if (own.value == 0 && !own.error) serve_requests();
  if (own.error) std::rethrow_exception(own.error);
  return own.value;
}

// ---- Waiting ----

// With the mutex, or as one of its waiters.
Result Stream::await(Batch& batch, bool is_urgent) {
  const auto wait_for = [&](uint64_t most_ns) {
    return context_.vk.WaitForFences(context_.device, 1, &batch.fence.get(), 1, most_ns);
  };
  Result result = kTimeout;
  if (context_.offer.is_discrete && is_urgent) {
    const Clock::time_point end = Clock::now() + kSpinPeriod;
    while ((result = wait_for(0)) == kTimeout && Clock::now() < end) continue;
  }
  if (result == kTimeout) result = wait_for(UINT64_MAX);
  for (uint64_t known = reached_; result == 0 && known < batch.value;) {
    reached_.compare_exchange_weak(known, batch.value);
  }
  return result;
}

Result Stream::await(uint64_t value, bool is_urgent) noexcept {
  Batch* first = nullptr;
  {
    const Lock lock(mutex_);
    value = std::min(value, flushed_);
    if (value <= reached_) return 0;
    for (Batch& batch : batches_) {
      if (batch.value >= value && (!first || batch.value < first->value)) first = &batch;
    }
    ++first->waiters;
  }
  const Result result = await(*first, is_urgent);
  --first->waiters;
  return result;
}

void Stream::wait(uint64_t value) {
  if (value <= reached_) return;
  if (bounce_) {
    const Lock lock(mutex_);
    if (value > flushed_) flush_list();
  }
  check(await(value, bounce_ != nullptr), "complete a command");
}

// After a failure nothing is left that could touch the caller's memory, or a buffer that it frees.
void Stream::finish() {
  try {
    wait(UINT64_MAX);
  } catch (...) {
    settle();
    throw;
  }
  if (!bounce_) return;
  for (size_t i = 0; i < delivery_count_; ++i) {
    std::memcpy(deliveries_[i].to, bounce_->data + deliveries_[i].offset,
                deliveries_[i].size_bytes);
  }
  claimed_bytes_ = delivery_count_ = 0;
}

// A wait can fail for a reason of its own while the commands run on, hence the second try.
void Stream::settle(uint64_t value) noexcept {
  if (await(value) != 0) await(value);
}

void Stream::settle() noexcept {
  {
    const Lock lock(mutex_);
    list_.clear();
  }
  settle(UINT64_MAX);
  if (bounce_) claimed_bytes_ = delivery_count_ = 0;
}

// ---- Commands ----

uint64_t Stream::claim(uint64_t size_bytes) {
  if (size_bytes > kBounceBytes - claimed_bytes_ || delivery_count_ == deliveries_.size()) finish();
  return std::exchange(claimed_bytes_, round_up(claimed_bytes_ + size_bytes, kBindingStepBytes));
}

uint64_t Stream::dispatch(const Dispatch& dispatch, uint64_t after, bool signals) {
  Command command{Command::kDispatch, signals};
  command.to_offset = dispatch.first_group;
  command.size = dispatch.groups;
  command.pipeline = static_cast<const Pipeline*>(dispatch.function);
  if (const size_t count = dispatch.constants.size(); count >= kPushedIntegers) {
    command.from = bounce_;
    command.from_offset = claim(4 * count);
    auto* next = reinterpret_cast<int32_t*>(bounce_->data + command.from_offset);
    for (size_t i = kPushedIntegers - 1; i < count; ++i) *next++ = dispatch.constants[i].value;
  }
  const Lock lock(mutex_);
  return add(command, &dispatch, after);
}

uint64_t Stream::upload(const Memory& to, uint64_t offset, uint64_t size_bytes,
                        const HostMemory& host, const uint8_t* data, uint64_t after) {
  uint64_t start = data - host.data();
  if (start % kLargestTexelBytes != 0) {  // As from a package at an odd place in its file.
    start -= start % kLargestTexelBytes;
    std::memmove(host.data() + start, data, size_bytes);
  }
  const Command copy{Command::kCopy,    1,     &Storage::of(to), offset,
                     &storage_of(host), start, size_bytes};
  if (!bounce_) return submit(copy, after);
  // Table rows come in many small pieces, and belong to the run, which fails if a flush does.
  const Lock lock(mutex_);
  return add(copy, nullptr, after);
}

// These copies gather until the last ones have arrived.
void Stream::download(const Memory& from, uint64_t offset, uint64_t size_bytes,
                      const HostMemory& host, uint8_t* data) {
  if (bounce_) return other().download(from, offset, size_bytes, host, data);
  const uint64_t start = data - host.data();
  Lock lock(mutex_);
  add({Command::kCopy, 0, &storage_of(host), start, &Storage::of(from), offset, size_bytes},
      nullptr, 0);
  const uint64_t before = flushed_, discards = discards_;
  {
    const Unlocked unlocked(lock);
    await(before, true);  // A failure shows again below.
  }
  try {
    if (flushed_ == before) flush_list();
  } catch (...) {
    list_.clear();
    ++discards_;
    throw;
  }
  const uint64_t done = flushed_;
  const bool is_lost = discards_ != discards;
  lock.unlock();
  const Result result = await(done, true);
  if (result != 0) settle(done);
  check(is_lost ? kErrorOutOfDeviceMemory : result, "complete a command");
}

void Stream::write(const Memory& to, uint64_t offset, uint64_t size_bytes, const void* data) {
  for (uint64_t done = 0; done < size_bytes; done += kBounceBytes) {
    const uint64_t piece = std::min(kBounceBytes, size_bytes - done);
    const uint64_t start = claim(piece);
    std::memcpy(bounce_->data + start, static_cast<const char*>(data) + done, piece);
    const Lock lock(mutex_);
    add({Command::kCopy, 0, &Storage::of(to), offset + done, bounce_, start, piece}, nullptr, 0);
  }
}

void Stream::read(const Memory& from, uint64_t offset, uint64_t size_bytes, void* data) {
  for (uint64_t done = 0; done < size_bytes; done += kBounceBytes) {
    const auto piece = static_cast<uint32_t>(std::min(kBounceBytes, size_bytes - done));
    const auto start = static_cast<uint32_t>(claim(piece));
    const Lock lock(mutex_);
    add({Command::kCopy, 0, bounce_, start, &Storage::of(from), offset + done, piece}, nullptr, 0);
    deliveries_[delivery_count_++] = {static_cast<char*>(data) + done, start, piece};
  }
}

void Stream::zero(const Memory& buffer, uint64_t /*size_bytes*/) {
  const Lock lock(mutex_);
  add({Command::kZero, 0, &Storage::of(buffer)}, nullptr, 0);
}

// ---- Timing ----

uint32_t Stream::first_query(const Batch& batch) const {
  return static_cast<uint32_t>(&batch - batches_.data()) * 2 * kMostCommands;
}

void Stream::start_timing() {
  if (context_.offer.timestamp_bits == 0) {
    fail(FLASHMEM_UNSUPPORTED, "%s has no timestamps in Vulkan; run without a trace, or on OpenCL",
         context_.offer.info.name);
  }
  wait(UINT64_MAX);
  QueryPoolCreateInfo info;
  info.queryCount = kBatches * 2 * kMostCommands;
  const Lock lock(mutex_);
  queries_ = context_.make(context_.vk.CreateQueryPool, info, context_.vk.DestroyQueryPool,
                           "time commands");
  first_timed_ = last_ + 1;
  pair_.clock_offset_ns = INT64_MIN;
}

void Stream::stop_timing() noexcept {
  Handle queries;
  {
    const Lock lock(mutex_);
    std::swap(queries, queries_);
    for (Batch& batch : batches_) batch.timed = 0;
    timed_ns_ = {};
  }
  settle(UINT64_MAX);
}

// The batch has ended. It began after its submission, which bounds the offset between the clocks.
void Stream::collect_times(Batch& batch) {
  if (batch.timed == 0) return;
  auto* first = &timed_ns_[batch.value - batch.timed - first_timed_];
  check(context_.vk.GetQueryPoolResults(context_.device, queries_.get(), first_query(batch),
                                        2 * batch.timed, batch.timed * sizeof *first, first,
                                        sizeof(int64_t), kQueryResult64 | kQueryResultWait),
        "time commands");
  const double period_ns = context_.offer.limits.timestampPeriod;
  for (auto* each = first; each < first + batch.timed; ++each) {
    // A double would round a count of nanoseconds since 1970.
    for (int64_t& time : *each)
      time += static_cast<int64_t>(static_cast<double>(time) * (period_ns - 1));
  }
  batch.timed = 0;
  const int64_t bound =
      std::chrono::nanoseconds(batch.submitted.time_since_epoch()).count() - (*first)[0];
  for (int64_t known = pair_.clock_offset_ns; known < bound;) {
    pair_.clock_offset_ns.compare_exchange_weak(known, bound);
  }
}

Queue::Times Stream::times(uint64_t value) {
  for (Stream* stream : pair_.streams) {
    stream->wait(UINT64_MAX);
    const Lock lock(stream->mutex_);
    for (Batch& batch : stream->batches_) stream->collect_times(batch);
  }
  const Lock lock(mutex_);
  const Clock::time_point origin{std::chrono::nanoseconds(pair_.clock_offset_ns)};
  const auto [start, end] = timed_ns_[value - first_timed_];
  return {origin + std::chrono::nanoseconds(start),
          origin + std::chrono::nanoseconds(std::max(start, end))};
}

}  // namespace flashmem::vk
