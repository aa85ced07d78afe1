// Reads the integers, strings and records of an encoded program, and never past their ends.
#pragma once

#include <utility>

#include "package/program.h"

namespace flashmem {

class FieldReader {
 public:
  FieldReader(std::string_view bytes, uint64_t version, const char* name)
      : bytes_(bytes), name_(name), version_(version), end_(bytes.size()) {}

  uint64_t version() const { return version_; }
  const char* name() const { return name_; }
  size_t at() const { return at_; }
  bool has_more() const { return at_ != end_; }
  // Only to where an earlier at() was, inside the same record.
  void seek(size_t at) { at_ = at; }

  uint64_t number(uint64_t limit = UINT64_MAX) {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      if (at_ == end_) fail_damaged(name_, "the program ends early, at byte", at_);
      const auto byte = static_cast<uint8_t>(bytes_[at_++]);
      if (shift == 63 && byte > 1) fail_damaged(name_, "an integer overflows at byte", at_);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) break;
    }
    if (value > limit) fail_damaged(name_, "a field of the program cannot be", value);
    return value;
  }

  int64_t signed_number() {
    const uint64_t value = number();
    return static_cast<int64_t>((value >> 1) ^ -(value & 1));
  }

  template <typename Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(number(static_cast<uint64_t>(last)));
  }

  // A length, which cannot promise more items than there are bytes left to encode.
  size_t count(size_t least_item_bytes) {
    const uint64_t items = number();
    if (items > (end_ - at_) / least_item_bytes) {
      fail_damaged(name_, "the program is too short for a length of", items);
    }
    return items;
  }

  std::string_view view() {
    const size_t length = count(1);
    at_ += length;
    return bytes_.substr(at_ - length, length);
  }

  // What has been read since an earlier at().
  std::string_view since(size_t start) const { return bytes_.substr(start, at_ - start); }

  // From version 2 a record starts with its length, and fields that `read` leaves are skipped.
  template <typename Read>
  auto record(Read read) {
    if (version_ == 1) return read();
    const size_t length = count(1);
    const size_t outer_end = std::exchange(end_, at_ + length);
    auto result = read();
    at_ = std::exchange(end_, outer_end);
    return result;
  }

  void require_end() const {
    if (at_ != end_) fail_damaged(name_, "the program has extra bytes from", at_);
  }

 private:
  std::string_view bytes_;
  const char* name_;
  uint64_t version_;
  size_t at_ = 0;
  size_t end_;  // Of the innermost record.
};

}  // namespace flashmem
