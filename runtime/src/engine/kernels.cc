#include "engine/kernels.h"

#include <algorithm>

#include "engine/limits.h"

namespace flashmem {
namespace {

constexpr size_t kLoadingThreads = 4;

}  // namespace

KernelBuild::KernelBuild(Model& model, std::string program_bytes, Charge scratch, Device& device,
                         const std::string& cache_dir)
    : package_(model.package),
      device_(device),
      bytes_(std::move(program_bytes)),
      scratch_(std::move(scratch)),
      cache_(device, cache_dir, prelude(), scratch_, bytes_.size()),
      functions_(model.functions) {
  functions_.resize(package_.program.kernels.size());
  load_cached();
  scratch_.use(bytes_.size());
  scratch_.release_unused();
  order_missing();
  const size_t threads = std::min(most_threads(), missing_.size());
  batches_ = device.compiles_singly() ? missing_.size() : threads;
  threads_.reserve(threads);
  working_ += threads;
  while (threads_.size() < threads) {
    threads_.push_back(std::async(std::launch::async, [this] { work(); }));
  }
  leave();
}

KernelBuild::~KernelBuild() { next_batch_ = batches_; }

std::string_view KernelBuild::prelude() const {
  return std::string_view(bytes_).substr(package_.program.prelude_offset,
                                         package_.program.prelude_bytes);
}

KernelCode KernelBuild::code(size_t kernel) const {
  const Kernel& record = package_.program.kernels[kernel];
  const bool is_shader = device_.info().api == FLASHMEM_API_VULKAN;
  const Kernel::Span span = is_shader ? record.shader : record.source;
  KernelCode code{record.name.c_str(), std::string_view(bytes_).substr(span.offset, span.size), {}};
  if (!is_shader) return code;
  package_.program.for_each_launch(kernel, [&](const Launch& launch, const Argument* arguments) {
    code.is_arena.resize(launch.argument_count, 1);
    for (size_t i = 0; i < code.is_arena.size(); ++i) {
      if (arguments[i].kind != ArgumentKind::kArena) code.is_arena[i] = 0;
    }
  });
  return code;
}

void KernelBuild::load_cached() {
  std::vector<std::pair<uint64_t, size_t>> hits;  // A binary, and a kernel in it.
  hits.reserve(functions_.size());
  for (size_t i = 0; i < functions_.size(); ++i) {
    if (const auto binary = cache_.find(cache_.key(code(i)))) hits.emplace_back(*binary, i);
  }
  std::sort(hits.begin(), hits.end());
  std::mutex taking;  // Guards `next` and the cache.
  auto next = hits.begin();
  const auto load = [&] {
    for (Lock lock(taking); next != hits.end();) {
      const auto first = next;
      const auto end = next =
          std::upper_bound(first, hits.end(), std::pair{first->first, SIZE_MAX});
      try {
        const std::unique_ptr<Binary> binary = cache_.load(first->first);
        const Unlocked unlocked(lock);
        for (auto hit = first; binary && hit != end; ++hit) {
          publish(hit->second, binary->function(code(hit->second)));
        }
      } catch (const Error&) {
        continue;  // A driver may change and keep its version. Any other fault shows again.
      }
    }
  };
  // Where a binary holds one kernel, the driver has most of its work still to do.
  std::vector<std::future<void>> helpers;
  const size_t threads =
      device_.compiles_singly() ? std::min({most_threads(), kLoadingThreads, hits.size()}) : 1;
  while (helpers.size() + 1 < threads) helpers.push_back(std::async(std::launch::async, load));
  load();
  for (std::future<void>& helper : helpers) helper.get();
}

// What a compiler takes is outside the budget.
size_t KernelBuild::most_threads() const {
  return std::min(device_.compiler_threads(), is_phone(device_.info()) ? 2 : SIZE_MAX);
}

void KernelBuild::order_missing() {
  std::vector<bool> is_listed(functions_.size());
  const auto list = [&](uint32_t kernel) {
    if (!functions_[kernel] && !is_listed[kernel]) missing_.push_back(kernel);
    is_listed[kernel] = true;
  };
  for (const Entry& entry : package_.program.entries) {
    for (const Launch& launch : entry.launches) list(launch.kernel);
  }
  for (uint32_t kernel = 0; kernel < functions_.size(); ++kernel) list(kernel);
}

void KernelBuild::work() noexcept {
  try {
    for (size_t batch = next_batch_++; batch < batches_; batch = next_batch_++) {
      compile(missing_.size() * batch / batches_, missing_.size() * (batch + 1) / batches_);
    }
  } catch (...) {
    next_batch_ = batches_;
    const Lock lock(mutex_);
    if (!error_) error_ = std::current_exception();
  }
  leave();
}

void KernelBuild::compile(size_t first, size_t end) {
  std::vector<std::string_view> sources{prelude()};
  std::vector<uint64_t> keys;
  for (size_t i = first; i < end; ++i) {
    const KernelCode own = code(missing_[i]);
    sources.push_back(own.code);
    keys.push_back(cache_.key(own));
  }
  const std::unique_ptr<Binary> binary = device_.compile(sources);
  for (size_t i = first; i < end; ++i) publish(missing_[i], binary->function(code(missing_[i])));
  cache_.store(*binary, keys);
}

void KernelBuild::publish(size_t kernel, std::unique_ptr<Function> function) {
  check_function(package_, device_, kernel, *function);
  const Lock lock(mutex_);
  functions_[kernel] = std::move(function);
  changed_.notify_all();
}

void KernelBuild::leave() {
  const Lock lock(mutex_);
  if (--working_ == 0) {
    std::string().swap(bytes_);
    scratch_ = Charge();
  }
  changed_.notify_all();
}

bool KernelBuild::await(size_t kernel, Clock::duration most) {
  Lock lock(mutex_);
  changed_.wait_for(lock, most, [&] { return error_ || functions_[kernel]; });
  if (error_) std::rethrow_exception(error_);
  return functions_[kernel] != nullptr;
}

void KernelBuild::await_first() {
  while (!missing_.empty() && !await(missing_.front(), kPollPeriod)) continue;
}

void KernelBuild::settle() noexcept {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return working_ == 0; });
}

void KernelBuild::await_all() {
  settle();
  if (error_) std::rethrow_exception(error_);
}

bool KernelBuild::has_succeeded() {
  const Lock lock(mutex_);
  return working_ == 0 && !error_;
}

}  // namespace flashmem
