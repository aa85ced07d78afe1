#include "transfers.h"

#include <sys/mman.h>

#include <cinttypes>

#include "checksum.h"

namespace flashmem {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from Linux 5.14.
constexpr uint64_t kPopulatedBytes = 2 << 20;

uint64_t count_elements(const Tensor& tensor) { return tensor.size_bytes / tensor.element_bytes; }

uint64_t count_pieces(uint64_t total, uint64_t per_piece) {
  return (total + per_piece - 1) / per_piece;
}

void check_buffers(const char* what, const std::vector<Tensor>& tensors,
                   const flashmem_buffer* buffers, size_t count, bool optional) {
  if (count != tensors.size() || (count != 0 && !buffers)) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "the run gives %zu %ss and the entry has %zu; give one for each", buffers ? count : 0,
         what, tensors.size());
  }
  for (size_t i = 0; i < count; ++i) {
    if (!buffers[i].data && optional) continue;
    const uint64_t given_bytes = buffers[i].data ? buffers[i].size_bytes : 0;
    if (given_bytes != tensors[i].size_bytes) {
      fail(FLASHMEM_INVALID_ARGUMENT,
           "%s '%s' has %" PRIu64 " bytes and must have %" PRIu64 "; check its shape and type",
           what, tensors[i].name.c_str(), given_bytes, tensors[i].size_bytes);
    }
  }
}

uint64_t row_number(const Table& table, const Tensor& tensor, const flashmem_buffer& buffer,
                    uint64_t index) {
  const auto rows = static_cast<int64_t>(table.rows);
  const int64_t row = read_integer(tensor, buffer, index);
  if (row < -rows || row >= rows) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "input '%s' holds %" PRId64 " at position %" PRIu64
         ", which is out of range for a table of %" PRId64
         " rows; use the tokenizer or vocabulary that belongs to this model",
         tensor.name.c_str(), row, index, rows);
  }
  return static_cast<uint64_t>(row < 0 ? row + rows : row);
}

class RowReader final : public Job {
 public:
  RowReader(const Request& request, const Lookup& lookup, const Queue& queue, uint64_t room_bytes)
      : request_(request),
        lookup_(lookup),
        table_(request.model->package.program.tables[lookup.table]),
        indices_(request.entry->inputs[lookup.input]),
        queue_(queue),
        rows_per_piece_(std::min(room_bytes / table_.row_bytes, kRowsPerPiece)) {}

  size_t pieces() const { return count_pieces(count_elements(indices_), rows_per_piece_); }

  // Each row's checksum lands where the next row goes, and the last one in the chunk's spare block.
  uint64_t run(size_t piece, Staging& staging, size_t lane) override {
    const Clock::time_point start = Clock::now();
    const Source& source = *request_.model->source;
    const uint64_t first = piece * rows_per_piece_;
    const uint64_t rows = std::min(rows_per_piece_, count_elements(indices_) - first);
    const uint64_t stored_bytes = table_.row_bytes + kRowChecksumBytes;
    const auto row_at = [&](uint64_t i) {
      return row_number(table_, indices_, request_.run.inputs[lookup_.input], first + i);
    };
    for (uint64_t i = 1; i < rows; ++i) {
      source.expect(table_.file_offset + row_at(i) * stored_bytes, stored_bytes);
    }
    for (uint64_t i = 0; i < rows; ++i) {
      const uint64_t row = row_at(i);
      uint8_t* to = staging.data() + i * table_.row_bytes;
      source.read(table_.file_offset + row * stored_bytes, stored_bytes, to);
      if (checksum(to, table_.row_bytes, row) != load_unaligned<uint64_t>(to + table_.row_bytes)) {
        fail_damaged(source.name(), "a table fails its checksum in row", row);
      }
    }
    if (request_.trace) {
      request_.trace->add(FLASHMEM_SPAN_ROWS, lane, lookup_.table, rows * stored_bytes, start);
    }
    queue_.write(request_.arena->memory, lookup_.arena_offset + first * table_.row_bytes,
                 rows * table_.row_bytes, staging.data(), &staging.busy);
    queue_.flush();
    return rows * stored_bytes;
  }

 private:
  const Request& request_;
  const Lookup& lookup_;
  const Table& table_;
  const Tensor& indices_;
  const Queue& queue_;
  uint64_t rows_per_piece_;
};

// A driver copies to ordinary memory on one thread, and pays that memory's page faults there too.
class OutputCopier final : public Job {
 public:
  OutputCopier(const Memory& arena, const Tensor& tensor, void* to, const Queue& queue,
               uint64_t piece_bytes)
      : arena_(arena), tensor_(tensor), to_(to), queue_(queue), piece_bytes_(piece_bytes) {}

  size_t pieces() const { return count_pieces(tensor_.size_bytes, piece_bytes_); }

  uint64_t run(size_t piece, Staging& staging, size_t /*lane*/) override {
    const uint64_t offset = piece * piece_bytes_;
    const uint64_t size_bytes = std::min(piece_bytes_, tensor_.size_bytes - offset);
    queue_.read(arena_, tensor_.arena_offset + offset, size_bytes, staging.data(), &staging.busy);
    staging.busy.wait();
    staging.busy.reset();
    std::memcpy(static_cast<uint8_t*>(to_) + offset, staging.data(), size_bytes);
    return 0;
  }

 private:
  const Memory& arena_;
  const Tensor& tensor_;
  void* to_;
  const Queue& queue_;
  uint64_t piece_bytes_;
};

}  // namespace

int64_t read_integer(const Tensor& tensor, const flashmem_buffer& buffer, uint64_t index) {
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const uint8_t*>(buffer.data) + index * tensor.element_bytes,
              tensor.element_bytes);
  if (tensor.dtype[0] == 'u') return static_cast<int64_t>(std::min<uint64_t>(bits, INT64_MAX));
  const uint64_t unused_bits = 64 - 8 * tensor.element_bytes;
  return static_cast<int64_t>(bits << unused_bits) >> unused_bits;
}

void check_arguments(const Package& package, const flashmem_run_options& run) {
  const Program& program = package.program;
  if (run.entry >= program.entries.size()) {
    fail(FLASHMEM_INVALID_ARGUMENT, "%s has no entry %zu; choose from 0 to %zu",
         package.name.c_str(), run.entry, program.entries.size() - 1);
  }
  if (run.spans && !run.span_count) {
    fail(FLASHMEM_INVALID_ARGUMENT, "the run has spans and no span_count; give both");
  }
  const Entry& entry = program.entries[run.entry];
  check_buffers("input", entry.inputs, run.inputs, run.input_count, false);
  check_buffers("output", entry.outputs, run.outputs, run.output_count, true);
  for (const Lookup& lookup : entry.lookups) {
    const Tensor& indices = entry.inputs[lookup.input];
    for (uint64_t i = 0; i < count_elements(indices); ++i) {
      row_number(program.tables[lookup.table], indices, run.inputs[lookup.input], i);
    }
  }
  for (const auto [kind, input] : entry.arguments) {
    if (kind != ArgumentKind::kInputScalar) continue;
    const int64_t value = read_integer(entry.inputs[input], run.inputs[input], 0);
    if (value < INT32_MIN || value > INT32_MAX) {
      fail(FLASHMEM_INVALID_ARGUMENT, "input '%s' is %" PRId64 "; give a value that fits 32 bits",
           entry.inputs[input].name.c_str(), value);
    }
  }
}

void copy_in(Lock& lock, Request& request, const Queue& queue, Streamer& streamer) {
  const Entry& entry = *request.entry;
  {
    const Unlocked unlocked(lock);
    for (size_t i = 0; i < entry.inputs.size(); ++i) {
      const Tensor& input = entry.inputs[i];
      if (input.size_bytes == 0) continue;
      queue.write(request.arena->memory, input.arena_offset, input.size_bytes,
                  request.run.inputs[i].data);
    }
  }
  for (const Lookup& lookup : entry.lookups) {
    RowReader reader(request, lookup, queue, streamer.payload_bytes());
    streamer.share(lock, reader, reader.pieces(), *request.model);
  }
}

bool has_unready_outputs(const Request& request) {
  uint64_t total_bytes = 0;
  for (const Tensor& output : request.entry->outputs) total_bytes += output.size_bytes;
  return total_bytes > std::max(request.ready_output_bytes, kStagedOutputBytes);
}

void make_outputs_ready(Lock& lock, Request& request) {
  uint64_t offset = request.ready_output_bytes;
  size_t i = 0;
  for (; offset >= request.entry->outputs[i].size_bytes; ++i) {
    offset -= request.entry->outputs[i].size_bytes;
  }
  const uint64_t size_bytes =
      std::min(kPopulatedBytes, request.entry->outputs[i].size_bytes - offset);
  request.ready_output_bytes += size_bytes;
  auto* start = static_cast<uint8_t*>(request.run.outputs[i].data);
  if (!start) return;
  const uint64_t lead = reinterpret_cast<uintptr_t>(start + offset) % getpagesize();
  const Unlocked unlocked(lock);
  madvise(start + offset - lead, lead + size_bytes, kPopulateWrite);  // A refusal only costs time.
}

void copy_out(Lock& lock, Request& request, const Queue& queue, Streamer& streamer) {
  const Entry& entry = *request.entry;
  const Memory& arena = request.arena->memory;
  std::vector<int32_t>& guard_values = request.model->guard_values;
  {
    const Unlocked unlocked(lock);
    for (size_t i = 0; i < entry.guards.size(); ++i) {
      queue.read(arena, entry.guards[i].arena_offset, sizeof(int32_t), &guard_values[i]);
    }
    for (size_t i = 0; i < entry.outputs.size(); ++i) {
      const Tensor& output = entry.outputs[i];
      void* to = request.run.outputs[i].data;
      if (to && output.size_bytes != 0 && output.size_bytes <= kStagedOutputBytes) {
        queue.read(arena, output.arena_offset, output.size_bytes, to);
      }
    }
    queue.finish();
  }
  for (size_t i = 0; i < entry.guards.size(); ++i) {
    if (guard_values[i] != 0)
      fail(FLASHMEM_INVALID_ARGUMENT, "%s", entry.guards[i].message.c_str());
  }
  for (size_t i = 0; i < entry.outputs.size(); ++i) {
    void* to = request.run.outputs[i].data;
    if (!to || entry.outputs[i].size_bytes <= kStagedOutputBytes) continue;
    OutputCopier copier(arena, entry.outputs[i], to, queue, streamer.payload_bytes());
    streamer.share(lock, copier, copier.pieces(), *request.model);
  }
}

}  // namespace flashmem
