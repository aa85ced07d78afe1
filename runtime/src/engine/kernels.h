// Turns a package's kernels into functions of one device, in the order of their first use.
#pragma once

#include <atomic>
#include <condition_variable>
#include <future>

#include "engine/kernel_cache.h"
#include "memory/model.h"

namespace flashmem {

class KernelBuild final : public Build {
 public:
  // Takes what the cache has, and starts compiling the rest. `scratch` holds `program_bytes`, and
  // the rest of it is room for cached binaries. Both are freed when the build ends.
  KernelBuild(Model& model, std::string program_bytes, Charge scratch, Device& device,
              const std::string& cache_dir);
  // Begins no further kernel, and waits for those begun.
  ~KernelBuild() override;

  // How many the cache did not have.
  size_t missing() const { return missing_.size(); }
  // These block, and throw the first failure.
  void await_first();
  void await_all();

  bool await(size_t kernel, Clock::duration most) override;
  void settle() noexcept override;
  bool has_succeeded() override;

 private:
  std::string_view prelude() const;
  KernelCode code(size_t kernel) const;
  size_t most_threads() const;
  void load_cached();
  void order_missing();
  void work() noexcept;
  void compile(size_t first, size_t end);
  void publish(size_t kernel, std::unique_ptr<Function> function);
  void leave();

  const Package& package_;
  Device& device_;
  std::string bytes_;
  Charge scratch_;
  KernelCache cache_;
  std::vector<uint32_t> missing_;
  size_t batches_ = 0;
  std::atomic<size_t> next_batch_{0};

  std::mutex mutex_;  // Guards every field below. A function does not change once it is there.
  std::condition_variable changed_;
  std::vector<std::unique_ptr<Function>>& functions_;
  std::exception_ptr error_;
  size_t working_ = 1;  // Threads, and the constructor.

  std::vector<std::future<void>> threads_;  // Last, so that they end first.
};

}  // namespace flashmem
