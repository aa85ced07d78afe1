// Commands that wait to be submitted together, as plain data of a fixed size. Lists with the same
// digest record the same, so a command buffer can be submitted again. Not safe between threads.
#pragma once

#include "device/vulkan/pipelines.h"
#include "device/vulkan/storage.h"

namespace flashmem::vk {

constexpr uint32_t kMostCommands = 96;
// Of each type, and of all types together.
constexpr uint32_t kMostDescriptors = 384;

struct Command {
  enum Kind : uint32_t { kDispatch, kCopy, kZero, kLayOut };

  Kind kind;
  uint32_t signals;
  const Storage* to = nullptr;
  uint64_t to_offset = 0;         // For a dispatch, its first work group.
  const Storage* from = nullptr;  // For a dispatch, it holds the integers that are not pushed.
  uint64_t from_offset = 0;
  uint64_t size = 0;  // In bytes, or in work groups.
  const Pipeline* pipeline = nullptr;
};

class CommandList {
 public:
  // Where a list is recorded. Signalling commands are timed unless `queries` is 0.
  struct Target {
    Dispatchable buffer;
    Object descriptors;
    Object queries;
    uint32_t first_query;
    bool can_compute;
  };

  bool empty() const { return count_ == 0; }
  uint32_t signals() const;
  bool has_room(const Dispatch* dispatch) const;
  void add(const Command& command, const Dispatch* dispatch);
  // The last command, which must be no dispatch.
  void drop_last() { --count_; }
  void clear() { count_ = bindings_ = integers_ = 0; }
  uint64_t digest() const;
  // Puts a barrier first, between dispatches and copies, and before each command that conflicts
  // with one since the last barrier.
  void record(const Context& context, const Target& target) const;

 private:
  class Recorder;

  std::array<Command, kMostCommands> commands_;
  std::array<const Storage*, kMostDescriptors> bound_;  // Of the dispatches, in order.
  std::array<int32_t, kMostCommands * kPushedIntegers / 2> pushed_;
  uint32_t count_ = 0;
  uint32_t bindings_ = 0;
  uint32_t integers_ = 0;
};

}  // namespace flashmem::vk
