// An open file, and reading from it.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <utility>

namespace flashmem {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

// Reads until `size_bytes` or the end of the file. Returns the count, or -1 with errno set.
int64_t read_fully(int descriptor, void* to, uint64_t size_bytes, uint64_t offset);

}  // namespace flashmem
