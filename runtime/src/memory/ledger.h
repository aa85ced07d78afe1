// The account of every byte that an engine holds. Safe from any thread.
#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <utility>

#include "base/error.h"

namespace flashmem {

constexpr uint64_t kNoBudget = uint64_t{1} << 63;

class Ledger {
 public:
  struct Totals {
    uint64_t budget_bytes = kNoBudget;
    uint64_t promised_bytes = 0;  // Never above the budget.
    uint64_t used_bytes = 0;      // The part of the promised bytes that is allocated.
    uint64_t peak_bytes = 0;
  };

  Totals totals() const {
    const std::lock_guard lock(mutex_);
    return totals_;
  }
  uint64_t budget_bytes() const { return totals().budget_bytes; }
  uint64_t free_bytes() const {
    const Totals now = totals();
    return now.budget_bytes - now.promised_bytes;
  }
  // The caller has already freed enough.
  void set_budget(uint64_t budget_bytes) {
    const std::lock_guard lock(mutex_);
    totals_.budget_bytes = budget_bytes;
  }

 private:
  friend class Charge;
  mutable std::mutex mutex_;
  Totals totals_;  // Guarded by mutex_.
};

// A share of the budget, taken before the memory is allocated and returned after it is freed.
class Charge {
 public:
  Charge() = default;
  Charge(Ledger& ledger, uint64_t size_bytes) : Charge(ledger, size_bytes, size_bytes) {}
  // Sets `size_bytes` aside, of which only `used_bytes` count towards the peak so far.
  Charge(Ledger& ledger, uint64_t size_bytes, uint64_t used_bytes)
      : ledger_(&ledger), size_bytes_(size_bytes) {
    {
      const std::lock_guard lock(ledger.mutex_);
      Ledger::Totals& totals = ledger.totals_;
      if (size_bytes > totals.budget_bytes - totals.promised_bytes) {
        fail(FLASHMEM_BUDGET_TOO_SMALL, "budget %s has no room for another %s; raise it",
             SizeText(totals.budget_bytes).c_str(), SizeText(size_bytes).c_str());
      }
      totals.promised_bytes += size_bytes;
    }
    use(used_bytes);
  }
  Charge(Charge&& other) noexcept { *this = std::move(other); }
  Charge& operator=(Charge&& other) noexcept {
    std::swap(ledger_, other.ledger_);
    std::swap(size_bytes_, other.size_bytes_);
    std::swap(used_bytes_, other.used_bytes_);
    return *this;
  }
  ~Charge() {
    if (!ledger_) return;
    const std::lock_guard lock(ledger_->mutex_);
    ledger_->totals_.promised_bytes -= size_bytes_;
    ledger_->totals_.used_bytes -= used_bytes_;
  }

  uint64_t size_bytes() const { return size_bytes_; }

  // Changes a share that is wholly in use. The caller has freed enough for a larger one.
  void resize(uint64_t size_bytes) {
    Charge change(*ledger_, size_bytes - std::min(size_bytes, size_bytes_));
    change.size_bytes_ = change.used_bytes_ = size_bytes_ - std::min(size_bytes, size_bytes_);
    size_bytes_ = used_bytes_ = size_bytes;
  }

  void release_unused() {
    const std::lock_guard lock(ledger_->mutex_);
    ledger_->totals_.promised_bytes -= std::exchange(size_bytes_, used_bytes_) - used_bytes_;
  }

  // Records how much of the share is allocated now. False, and no change, if that exceeds it.
  bool use(uint64_t used_bytes) {
    if (used_bytes > size_bytes_) return false;
    const std::lock_guard lock(ledger_->mutex_);
    Ledger::Totals& totals = ledger_->totals_;
    totals.used_bytes += used_bytes - std::exchange(used_bytes_, used_bytes);
    totals.peak_bytes = std::max(totals.peak_bytes, totals.used_bytes);
    return true;
  }

 private:
  Ledger* ledger_ = nullptr;
  uint64_t size_bytes_ = 0;
  uint64_t used_bytes_ = 0;
};

}  // namespace flashmem
