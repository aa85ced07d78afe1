// One queue's timeline values, as a ring of its latest events. Safe from any thread.
//
// The queue is in order, so any later event stands for one that the ring has dropped. That event's
// command is already queued, so waiting for it instead can cost time, but cannot deadlock.
// Events go back to the driver after the mutex is released, since that call may wait for its locks.
#pragma once

#include <algorithm>
#include <array>
#include <condition_variable>

#include "device/opencl/objects.h"

namespace flashmem::cl {

class Timeline {
 public:
  // Keeps a value's event alive without a call to the driver. Null if the value is reached.
  class Loan {
   public:
    Loan(Timeline& timeline, uint64_t value) : timeline_(timeline) {
      if (value == 0) return;
      const Lock lock(timeline.mutex_);
      if (value <= timeline.reached_) return;
      value_ = std::max(value, timeline.oldest());
      Place& place = timeline.place(value_);
      ++place.loans;
      event_ = place.event.get();
    }
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() {
      if (value_ == 0) return;
      Event ended;
      const Lock lock(timeline_.mutex_);
      Place& place = timeline_.place(value_);
      if (--place.loans != 0) return;
      if (value_ <= timeline_.reached_) ended = std::move(place.event);
      timeline_.returned_.notify_all();
    }

    uint64_t value() const { return value_; }
    // As a wait list.
    Uint count() const { return event_ ? 1 : 0; }
    const Object* list() const { return event_ ? &event_ : nullptr; }

   private:
    Timeline& timeline_;
    uint64_t value_ = 0;
    Object event_ = nullptr;
  };

  uint64_t last() const {
    const Lock lock(mutex_);
    return last_;
  }

  // The first value that has not been reached, and that the ring still has.
  uint64_t first_pending() const {
    const Lock lock(mutex_);
    return std::max(reached_ + 1, oldest());
  }
  bool is_full() const {
    const Lock lock(mutex_);
    return last_ - reached_ >= kPlaces - 1;
  }

  // Called in the queue's order, by a thread that holds no loan.
  uint64_t append(Event event) noexcept {
    Lock lock(mutex_);
    Place& next = place(last_ + 1);
    returned_.wait(lock, [&] { return next.loans == 0; });
    std::swap(next.event, event);
    return ++last_;
  }

  // Records that the commands up to `value` have ended, and gives their events back to the driver.
  void reach(uint64_t value) noexcept {
    std::array<Event, kPlaces> ended;
    const Lock lock(mutex_);
    for (uint64_t next = std::max(reached_ + 1, oldest()); next <= value; ++next) {
      if (place(next).loans == 0) ended[next % kPlaces] = std::move(place(next).event);
    }
    reached_ = std::max(reached_, value);
  }

 private:
  // Twice the default window of launches, so that a dropped event is long complete.
  static constexpr uint64_t kPlaces = 256;

  struct Place {
    Event event;
    uint32_t loans = 0;
  };

  Place& place(uint64_t value) { return places_[value % kPlaces]; }
  uint64_t oldest() const { return last_ < kPlaces ? 1 : last_ - kPlaces + 1; }

  mutable std::mutex mutex_;  // Guards every field below.
  std::condition_variable returned_;
  std::array<Place, kPlaces> places_;
  uint64_t last_ = 0;
  uint64_t reached_ = 0;
};

}  // namespace flashmem::cl
