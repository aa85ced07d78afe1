#include "device/vulkan/commands.h"

#include <algorithm>

#include "base/checksum.h"

namespace flashmem::vk {

uint32_t CommandList::signals() const {
  uint32_t total = 0;
  for (uint32_t i = 0; i < count_; ++i) total += commands_[i].signals;
  return total;
}

bool CommandList::has_room(const Dispatch* dispatch) const {
  return count_ < commands_.size() &&
         (!dispatch || (bindings_ + dispatch->bindings.size() < bound_.size() &&
                        integers_ + kPushedIntegers <= pushed_.size()));
}

void CommandList::add(const Command& command, const Dispatch* dispatch) {
  commands_[count_++] = command;
  if (!dispatch) return;
  for (const auto& [position, memory] : dispatch->bindings) {
    if (command.pipeline->signature[position] != kUnused)
      bound_[bindings_++] = &Storage::of(*memory);
  }
  if (command.from) bound_[bindings_++] = command.from;
  const size_t pushed = std::min<size_t>(dispatch->constants.size(), kPushedIntegers - 1);
  for (size_t i = 0; i < pushed; ++i) pushed_[integers_++] = dispatch->constants[i].value;
}

// An address may come again for another object, but a serial does not.
uint64_t CommandList::digest() const {
  const auto serial = [](const auto* object) { return object ? object->serial : 0; };
  uint64_t sum = checksum(pushed_.data(), integers_ * sizeof(int32_t));
  for (uint32_t i = 0; i < count_; ++i) {
    const Command& command = commands_[i];
    const uint64_t fields[] = {
        command.kind,        serial(command.to), command.to_offset,       serial(command.from),
        command.from_offset, command.size,       serial(command.pipeline)};
    sum = checksum(fields, sizeof fields, sum);
  }
  for (uint32_t i = 0; i < bindings_; ++i) sum = checksum(&bound_[i]->serial, sizeof sum, sum);
  return sum;
}

class CommandList::Recorder {
 public:
  Recorder(const CommandList& list, const Context& context, const Target& target)
      : vk_(context.vk),
        context_(context),
        target_(target),
        buffer_(target.buffer),
        bound_(list.bound_.data()),
        pushed_(list.pushed_.data()),
        query_(target.first_query),
        stages_(kPipelineStageTransfer | (target.can_compute ? kPipelineStageComputeShader : 0)),
        reads_(kAccessTransferRead | (target.can_compute ? kAccessShaderRead : 0)),
        writes_(kAccessTransferWrite | (target.can_compute ? kAccessShaderWrite : 0)) {
    barrier();
  }

  void record(const Command& command) {
    const bool is_timed = command.signals && target_.queries;
    const bool computes = command.kind == Command::kDispatch;
    const bool changes_stage = std::exchange(computed_, computes) != computes && !is_first_;
    if (changes_stage || is_timed || conflicts(command)) {
      computes && !changes_stage ? kernel_barrier() : barrier();
    }
    is_first_ = false;
    for_each_use(command, [&](const Storage* storage, bool is_written) {
      used_[used_count_++] = {storage, is_written};
    });
    if (is_timed) stamp();
    if (command.kind == Command::kDispatch) dispatch(command);
    if (command.kind == Command::kCopy) copy(command);
    if (command.kind == Command::kLayOut) lay_out(*command.to);
    if (command.kind == Command::kZero) {
      vk_.CmdFillBuffer(buffer_, command.to->object.get(), 0, kWholeSize, 0);
    }
    if (is_timed) stamp();
  }

  void end() {
    if (host_reads_) barrier(stages_, writes_, kPipelineStageHost, kAccessHostRead);
  }

 private:
  template <typename Visitor>
  void for_each_use(const Command& command, Visitor visit) const {
    if (command.kind != Command::kDispatch) {
      if (command.to) visit(command.to, true);
      if (command.from) visit(command.from, false);
      return;
    }
    const Storage* const* next = bound_;
    for (const char letter : command.pipeline->parameters()) {
      if (letter == kUnused || letter == kInteger) continue;
      const Storage* storage = *next++;
      visit(storage->viewed ? storage->viewed : storage,
            letter == kWrittenBuffer || letter == kWrittenImage);
    }
  }

  bool conflicts(const Command& command) const {
    bool found = false;
    for_each_use(command, [&](const Storage* storage, bool is_written) {
      for (size_t i = 0; i < used_count_; ++i) {
        found |= used_[i].storage == storage && (is_written || used_[i].is_written);
      }
    });
    return found;
  }

  void barrier() { barrier(stages_, writes_, stages_, reads_ | writes_); }
  void kernel_barrier() {
    barrier(kPipelineStageComputeShader, kAccessShaderWrite, kPipelineStageComputeShader,
            kAccessShaderRead | kAccessShaderWrite);
  }
  void barrier(Flags stages, Flags access, Flags later_stages, Flags later_access) {
    MemoryBarrier all;
    all.srcAccessMask = access;
    all.dstAccessMask = later_access;
    vk_.CmdPipelineBarrier(buffer_, stages, later_stages, 0, 1, &all, 0, nullptr, 0, nullptr);
    used_count_ = 0;
  }

  void stamp() {
    vk_.CmdWriteTimestamp(buffer_, kPipelineStageBottomOfPipe, target_.queries, query_++);
  }

  // The general layout lets some rows be uploaded while kernels read others.
  void lay_out(const Storage& image) {
    ImageMemoryBarrier change;
    change.dstAccessMask = reads_ | writes_;
    change.image = image.object.get();
    vk_.CmdPipelineBarrier(buffer_, stages_, stages_, 0, 0, nullptr, 0, nullptr, 1, &change);
  }

  void copy(const Command& command) {
    const Object from = command.from->object.get();
    const Storage& to = *command.to;
    host_reads_ |= to.data != nullptr;
    if (to.format == Format::kBuffer) {
      const BufferCopy range{command.from_offset, command.to_offset, command.size};
      vk_.CmdCopyBuffer(buffer_, from, to.object.get(), 1, &range);
      return;
    }
    const uint64_t row = row_bytes(to.format, to.width_texels);
    BufferImageCopy rows;
    rows.bufferOffset = command.from_offset;
    rows.imageOffset[1] = static_cast<int32_t>(command.to_offset / row);
    rows.imageExtent = {to.width_texels, static_cast<uint32_t>(command.size / row), 1};
    vk_.CmdCopyBufferToImage(buffer_, from, to.object.get(), kImageLayoutGeneral, 1, &rows);
  }

  void dispatch(const Command& command) {
    const Pipeline& pipeline = *command.pipeline;
    DescriptorSetAllocateInfo wanted;
    wanted.descriptorPool = target_.descriptors;
    wanted.pSetLayouts = &pipeline.set_layout.get();
    WriteDescriptorSet write;
    check(vk_.AllocateDescriptorSets(context_.device, &wanted, &write.dstSet), "pass arguments");
    std::array<int32_t, kPushedIntegers> integers{};
    uint32_t count = 1;
    for (uint32_t i = 0; i < pipeline.signature.size(); ++i) {
      const char letter = pipeline.signature[i];
      if (letter == kInteger && count < kPushedIntegers) integers[count++] = *pushed_++;
      if (letter == kUnused || letter == kInteger) continue;
      const Storage& storage = **bound_++;
      const DescriptorImageInfo image{0, storage.view.get(), kImageLayoutGeneral};
      const DescriptorBufferInfo range{storage.object.get(),
                                       i < pipeline.count ? 0 : command.from_offset, kWholeSize};
      write.dstBinding = i;
      write.descriptorType = descriptor_type(letter);
      write.pImageInfo = &image;
      write.pBufferInfo = &range;
      write.pTexelBufferView = &storage.view.get();
      vk_.UpdateDescriptorSets(context_.device, 1, &write, 0, nullptr);
    }
    const Object layout = pipeline.layout.get();
    vk_.CmdBindPipeline(buffer_, kPipelineBindPointCompute, pipeline.pipeline.get());
    vk_.CmdBindDescriptorSets(buffer_, kPipelineBindPointCompute, layout, 0, 1, &write.dstSet, 0,
                              nullptr);
    const uint64_t most = context_.offer.limits.maxComputeWorkGroupCount[0];
    for (uint64_t first = 0; first < command.size; first += most) {
      if (first != 0) {  // The parts write one buffer, and the launch still uses all that it did.
        const size_t uses = used_count_;
        kernel_barrier();
        used_count_ = uses;
      }
      integers[0] = static_cast<int32_t>(command.to_offset + first);
      vk_.CmdPushConstants(buffer_, layout, kShaderStageCompute, 0, 4 * count, integers.data());
      vk_.CmdDispatch(buffer_, std::min(most, command.size - first), 1, 1);
    }
  }

  struct Used {
    const Storage* storage;
    bool is_written;
  };

  const Api& vk_;
  const Context& context_;
  const Target& target_;
  Dispatchable buffer_;
  const Storage* const* bound_;  // These two move on with each dispatch.
  const int32_t* pushed_;
  uint32_t query_;
  const Flags stages_, reads_, writes_;
  std::array<Used, kMostDescriptors + 2 * kMostCommands> used_;  // Since the last barrier.
  size_t used_count_ = 0;
  bool is_first_ = true;
  bool computed_ = false;  // The last command was a dispatch.
  bool host_reads_ = false;
};

void CommandList::record(const Context& context, const Target& target) const {
  const Api& vk = context.vk;
  const CommandBufferBeginInfo begin;
  check(vk.ResetCommandBuffer(target.buffer, 0), "record commands");
  if (target.descriptors)
    check(vk.ResetDescriptorPool(context.device, target.descriptors, 0), "record commands");
  check(vk.BeginCommandBuffer(target.buffer, &begin), "record commands");
  if (target.queries && context.has_two_queues()) {  // A copy engine cannot do this itself.
    vk.ResetQueryPoolEXT(context.device, target.queries, target.first_query, 2 * kMostCommands);
  } else if (target.queries) {
    vk.CmdResetQueryPool(target.buffer, target.queries, target.first_query, 2 * kMostCommands);
  }
  Recorder recorder(*this, context, target);
  for (uint32_t i = 0; i < count_; ++i) recorder.record(commands_[i]);
  recorder.end();
  check(vk.EndCommandBuffer(target.buffer), "record commands");
}

}  // namespace flashmem::vk
