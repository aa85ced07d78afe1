#include "package/package.h"

#include <algorithm>
#include <cinttypes>

#include "base/checksum.h"
#include "base/error.h"

namespace flashmem {
namespace {

// Upper bounds on what a Model and its loading hold, beyond the program itself.
constexpr uint64_t kModelBytes = 16 << 10;  // Includes two copies of the longest path.
constexpr uint64_t kBytesPerPage = 32;
constexpr uint64_t kBytesPerKernel = 128;
constexpr uint64_t kBytesPerShader = 384;
constexpr uint64_t kBytesPerClass = 128;

Program decode_and_verify(std::string_view bytes, const Header& header, const char* name) {
  Program program = decode(bytes, header.version, name);
  verify(program, header.program_offset, name);
  return program;
}

template <typename Visitor>
void for_each_tensor(const Entry& entry, Visitor visit) {
  for (const Tensor& tensor : entry.inputs) visit(tensor);
  for (const Tensor& tensor : entry.outputs) visit(tensor);
}

}  // namespace

Package::Package(std::string_view program_bytes, const Header& header, const char* source_name,
                 const Footprint* real)
    : name(source_name),
      program(decode_and_verify(program_bytes, header, source_name)),
      needs(program, Footprint::stated(program)),
      load_bytes(program_bytes.size()) {
  bookkeeping_bytes = kModelBytes + program.heap_bytes + program.pages.size() * kBytesPerPage +
                      program.kernels.size() * kBytesPerKernel +
                      needs.classes.size() * kBytesPerClass;
  if (program.state_parts.size() > 1) {
    bookkeeping_bytes += program.state_parts.size() * kSlotRecordBytes;
  }
  for (const Entry& entry : program.entries) {
    buffer_bytes = std::max(buffer_bytes, entry.arena_bytes);
    value_count = std::max(value_count, entry.value_count());
    for (const Argument& argument : entry.arguments) {
      if (argument.kind == ArgumentKind::kView) views[argument.value - 1] = true;
    }
    size_t read_back = entry.guards.size();
    for (const Step& step : entry.steps) {
      if (step.kind == StepKind::kReadBack) read_back = std::max<size_t>(read_back, step.count);
    }
    read_back_count = std::max(read_back_count, read_back);
    // The two descriptions to spare are part of what covers the entry itself; see decode.cc.
    bookkeeping_bytes +=
        (entry.inputs.size() + entry.outputs.size() + 2) * sizeof(flashmem_tensor_info) +
        read_back * sizeof(int32_t);
  }
  forecast.resize(value_count);
  bookkeeping_bytes += value_count * sizeof(Range);
  describe_tensors();
  describe_min_tensors();

  const bool has_shaders = program.apis() & FLASHMEM_API_VULKAN;
  if (has_shaders) bookkeeping_bytes += program.kernels.size() * kBytesPerShader;
  const Footprint stated = Footprint::stated(program);
  weigh(stated);
  const uint64_t held_bytes = kEngineBytes + stated.device_bytes + fixed_bytes();
  min_budget_bytes = held_bytes + min_working_bytes();
  resident_budget_bytes = held_bytes + std::max(resident_run_bytes(), load_bytes);
  stated_arena_bytes = arena_bytes;
  if (!real || !has_shaders) return;
  needs = Needs(program, *real);
  weigh(*real);
}

void Package::weigh(const Footprint& footprint) {
  arena_bytes =
      footprint.size_of(Extent::buffer(buffer_bytes), false) + value_count * sizeof(int64_t);
  for (const SlotClass& image : program.scratch) {
    arena_bytes += footprint.size_of(image, false) + kSlotRecordBytes;
  }
  for (const bool has_view : views) arena_bytes += has_view ? kSlotRecordBytes : 0;
  state_bytes = 0;
  for (const uint64_t part : program.state_parts) {
    state_bytes += footprint.size_of(Extent::buffer(part), false);
  }
}

void Package::describe_tensors() {
  first_tensor_.reserve(program.entries.size());
  size_t count = 0;
  for (const Entry& entry : program.entries) {
    first_tensor_.push_back(count);
    count += entry.inputs.size() + entry.outputs.size();
  }
  tensors_.reserve(count);
  for (const Entry& entry : program.entries) {
    for_each_tensor(entry, [&](const Tensor& tensor) {
      tensors_.push_back({tensor.name.c_str(), tensor.dtype.data(), tensor.shape.data(),
                          tensor.shape.size(), tensor.size_bytes});
    });
  }
}

void Package::describe_min_tensors() {
  size_t axes = 0;
  for (const Entry& entry : program.entries) {
    for_each_tensor(entry, [&](const Tensor& tensor) { axes += tensor.sizes.size(); });
  }
  if (axes == 0) return;
  min_sizes_.reserve(axes);
  min_tensors_ = tensors_;
  bookkeeping_bytes += axes * sizeof(uint64_t) + tensors_.size() * sizeof(flashmem_tensor_info);
  auto next = min_tensors_.begin();
  for (const Entry& entry : program.entries) {
    std::transform(entry.variables.begin(), entry.variables.end(), forecast.begin(),
                   [](const Variable& variable) {
                     return Range{variable.low, variable.high};
                   });
    evaluate(entry, forecast.data());
    for_each_tensor(entry, [&](const Tensor& tensor) {
      flashmem_tensor_info& info = *next++;
      if (!tensor.varies()) return;
      info.shape = min_sizes_.data() + min_sizes_.size();
      for (size_t axis = 0; axis < info.rank; ++axis) {
        const int64_t low = forecast[entry.variables.size() + tensor.sizes[axis]].low;
        min_sizes_.push_back(std::min<uint64_t>(std::max<int64_t>(low, 0), tensor.shape[axis]));
      }
      info.size_bytes = std::min(dense_bytes(tensor, info.shape), tensor.size_bytes);
    });
  }
}

const Attachment& Package::attachment(size_t index) const {
  if (index >= program.attachments.size()) {
    fail(FLASHMEM_INVALID_ARGUMENT, "%s has %zu attachments; ask for one below that, not for %zu",
         name.c_str(), program.attachments.size(), index);
  }
  return program.attachments[index];
}

void Package::read_attachment(const Source& source, size_t index, void* to,
                              uint64_t size_bytes) const {
  const Attachment& wanted = attachment(index);
  const uint64_t room_bytes = to ? size_bytes : 0;
  if (room_bytes != wanted.size_bytes) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "attachment '%s' has %" PRIu64 " bytes and the buffer %" PRIu64 "; give one of its size",
         wanted.name.c_str(), wanted.size_bytes, room_bytes);
  }
  source.read(wanted.file_offset, room_bytes, static_cast<uint8_t*>(to));
  if (checksum(to, room_bytes) != wanted.checksum) {
    fail_damaged(name.c_str(), "an attachment fails its checksum at offset", wanted.file_offset);
  }
}

// A plan buys its staging before it keeps a page.
uint64_t Package::resident_run_bytes() const {
  const std::vector<uint32_t>& steps = program.plan.stream_order;
  const auto extra =
      program.plan.planned ? std::count(steps.begin(), steps.end(), kStagingStep) : 0;
  const uint64_t chunks = std::min(static_cast<uint64_t>(extra) + 1, kMaxStagingChunks);
  return arena_bytes + chunks * needs.staging_bytes + needs.all_page_bytes + needs.all_chosen_bytes;
}

}  // namespace flashmem
