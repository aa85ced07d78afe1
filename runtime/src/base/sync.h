// The engine's lock and clock.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>

namespace flashmem {

// A function that takes a Lock& is called with the engine's mutex held, and may release it.
using Lock = std::unique_lock<std::mutex>;
using Clock = std::chrono::steady_clock;

// How often a waiting or running caller is asked whether it has been interrupted.
constexpr std::chrono::milliseconds kPollPeriod{50};

// Releases a lock for a scope.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

inline double ms_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

}  // namespace flashmem
