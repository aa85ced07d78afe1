#include "engine/transfers.h"

#include <sys/mman.h>

#include "base/checksum.h"

namespace flashmem {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from Linux 5.14.
constexpr uint64_t kPopulatedBytes = 2 << 20;

uint64_t count_pieces(uint64_t total, uint64_t per_piece) {
  return (total + per_piece - 1) / per_piece;
}

class RowReader final : public Job {
 public:
  RowReader(const Run& run, const Lookup& lookup, Queue& queue, uint64_t room_bytes)
      : run_(run),
        lookup_(lookup),
        table_(run.model->package.program.tables[lookup.table]),
        indices_(run.entry->inputs[lookup.input]),
        queue_(queue),
        rows_(count_rows(run.model->package.program, *run.entry, lookup, run.options)),
        rows_per_piece_(std::min(room_bytes / table_.row_bytes, kRowsPerPiece)) {}

  size_t pieces() const { return count_pieces(rows_, rows_per_piece_); }
  uint64_t size_bytes() const { return rows_ * table_.row_bytes; }

  // Each row's checksum lands where the next row goes, so `to` needs room for the last one.
  // Returns how many bytes of the package it read.
  uint64_t read(size_t piece, uint8_t* to, size_t lane) const {
    const Clock::time_point start = Clock::now();
    const Source& source = *run_.model->source;
    const uint64_t first = piece * rows_per_piece_;
    const uint64_t rows = rows_in(piece);
    const auto row_at = [&](uint64_t i) {
      return row_number(table_, indices_, run_.options.inputs[lookup_.input], first + i);
    };
    bool is_first = true;  // It is read at once, while the flash fetches the others.
    for (uint64_t i = 0; i < rows; ++i) {
      for_each_range(row_at(i), [&](uint64_t offset, uint64_t size_bytes) {
        if (!std::exchange(is_first, false)) source.expect(offset, size_bytes);
      });
    }
    for (uint64_t i = 0; i < rows; ++i, to += table_.row_bytes) {
      const uint64_t row = row_at(i);
      uint8_t* next = to;
      for_each_range(row, [&](uint64_t offset, uint64_t size_bytes) {
        source.read(offset, size_bytes, next);
        next += size_bytes;
      });
      if (checksum(to, table_.row_bytes, row) != load_unaligned<uint64_t>(to + table_.row_bytes)) {
        fail_damaged(source.name(), "a table fails its checksum in row", row);
      }
    }
    const uint64_t read_bytes = rows * (table_.row_bytes + kRowChecksumBytes);
    if (run_.trace) run_.trace->add(FLASHMEM_SPAN_ROWS, lane, lookup_.table, read_bytes, start);
    return read_bytes;
  }

  // The last checksum lands in the chunk's spare block.
  uint64_t run(size_t piece, Staging& staging, size_t lane) override {
    const uint64_t read_bytes = read(piece, staging.data(), lane);
    const uint64_t offset = lookup_.arena_offset + piece * rows_per_piece_ * table_.row_bytes;
    staging.occupy(queue_, queue_.upload(run_.memory(), offset, rows_in(piece) * table_.row_bytes,
                                         staging.memory(), staging.data(), 0));
    return read_bytes;
  }

 private:
  uint64_t rows_in(size_t piece) const {
    return std::min(rows_per_piece_, rows_ - piece * rows_per_piece_);
  }

  // The parts of the file that hold a row and then its checksum.
  template <typename Visitor>
  void for_each_range(uint64_t row, Visitor visit) const {
    const Program& program = run_.model->package.program;
    const TablePages* paged = program.pages_of(lookup_.table);
    if (!paged) {
      const uint64_t stored_bytes = table_.row_bytes + kRowChecksumBytes;
      return visit(table_.file_offset + row * stored_bytes, stored_bytes);
    }
    const Page& page = program.pages[paged->pages[row / paged->rows_per_page]];
    visit(page.file_offset + row % paged->rows_per_page * table_.row_bytes, table_.row_bytes);
    visit(table_.file_offset + row * kRowChecksumBytes, kRowChecksumBytes);
  }

  const Run& run_;
  const Lookup& lookup_;
  const Table& table_;
  const Tensor& indices_;
  Queue& queue_;
  uint64_t rows_;
  uint64_t rows_per_piece_;
};

// Moves a large tensor through staging, a piece for each reader. A driver would copy ordinary
// memory on one thread, and pay its page faults there too.
template <typename Move>
void move_in_pieces(Lock& lock, const Run& run, Streamer& streamer, uint64_t size_bytes,
                    const Move& move) {
  class Mover final : public Job {
   public:
    Mover(const Move& move, uint64_t size_bytes, uint64_t piece_bytes)
        : move_(move), size_bytes_(size_bytes), piece_bytes_(piece_bytes) {}

    uint64_t run(size_t piece, Staging& staging, size_t /*lane*/) override {
      const uint64_t offset = piece * piece_bytes_;
      move_(offset, std::min(piece_bytes_, size_bytes_ - offset), staging);
      return 0;
    }

   private:
    const Move& move_;
    uint64_t size_bytes_;
    uint64_t piece_bytes_;
  };
  Mover mover(move, size_bytes, streamer.payload_bytes());
  streamer.share(lock, mover, count_pieces(size_bytes, streamer.payload_bytes()), *run.model);
}

// What the run would write to an output's buffer if it ended now. A size that a step has yet to
// set counts at its least, so the rest of a buffer that was made for the bounds stays untouched.
uint64_t likely_bytes(Run& run, size_t output) {
  const flashmem_buffer& buffer = run.options.outputs[output];
  if (!buffer.data) return 0;
  return std::min(buffer.size_bytes, run.values().clamped_bytes(run.entry->outputs[output]));
}

}  // namespace

void copy_in(Lock& lock, const Run& run, Queue& queue, Streamer& streamer) {
  const Entry& entry = *run.entry;
  for (size_t i = 0; i < entry.inputs.size(); ++i) {
    const uint64_t size_bytes = input_bytes(entry, run.options, i);
    if (size_bytes == 0 || entry.inputs[i].on_host) continue;
    const uint64_t offset = entry.inputs[i].arena_offset;
    const auto* data = static_cast<const uint8_t*>(run.options.inputs[i].data);
    if (size_bytes > kStagedBytes) {
      move_in_pieces(lock, run, streamer, size_bytes,
                     [&](uint64_t at, uint64_t piece_bytes, Staging& staging) {
                       std::memcpy(staging.data(), data + at, piece_bytes);
                       staging.occupy(queue, queue.upload(run.memory(), offset + at, piece_bytes,
                                                          staging.memory(), staging.data(), 0));
                     });
    } else {
      const Unlocked unlocked(lock);
      queue.write(run.memory(), offset, size_bytes, data);
    }
  }
}

void look_up(Lock& lock, const Run& run, const Lookup& lookup, Queue& queue, Streamer& streamer,
             RowBuffer& buffer) {
  RowReader reader(run, lookup, queue, streamer.payload_bytes());
  if (reader.pieces() != 1 ||
      reader.size_bytes() + kRowChecksumBytes > buffer.bytes.size() - buffer.used_bytes) {
    return streamer.share(lock, reader, reader.pieces(), *run.model);
  }
  uint8_t* rows = buffer.bytes.data() + buffer.used_bytes;
  buffer.used_bytes += reader.size_bytes();
  const Clock::time_point start = Clock::now();
  uint64_t read_bytes = 0;
  {
    const Unlocked unlocked(lock);
    read_bytes = reader.read(0, rows, 0);
    queue.write(run.memory(), lookup.arena_offset, reader.size_bytes(), rows);
  }
  streamer.count_read(lock, *run.model, read_bytes, start);
}

bool has_unready_outputs(Run& run) {
  uint64_t total_bytes = 0;
  for (size_t i = 0; i < run.entry->outputs.size(); ++i) total_bytes += likely_bytes(run, i);
  return total_bytes > std::max(run.ready_output_bytes, kStagedBytes);
}

void make_outputs_ready(Lock& lock, Run& run) {
  uint64_t offset = run.ready_output_bytes;
  size_t i = 0;
  for (; offset >= likely_bytes(run, i); ++i) offset -= likely_bytes(run, i);
  const uint64_t size_bytes = std::min(kPopulatedBytes, likely_bytes(run, i) - offset);
  run.ready_output_bytes += size_bytes;
  auto* start = static_cast<uint8_t*>(run.options.outputs[i].data);
  const uint64_t lead = reinterpret_cast<uintptr_t>(start + offset) % getpagesize();
  const Unlocked unlocked(lock);
  madvise(start + offset - lead, lead + size_bytes, kPopulateWrite);  // A refusal only costs time.
}

void copy_out(Lock& lock, Run& run, Queue& queue, Streamer& streamer) {
  const Entry& entry = *run.entry;
  const flashmem_run_options& options = run.options;
  const Values values = run.values();
  std::vector<int32_t>& guard_values = run.model->read_back;
  {
    const Unlocked unlocked(lock);
    for (size_t i = 0; i < entry.guards.size(); ++i) {
      queue.read(run.memory(), entry.guards[i].arena_offset, sizeof(int32_t), &guard_values[i]);
    }
    for (size_t i = 0; options.output_shapes && i < entry.outputs.size(); ++i) {
      values.output_bytes(entry.outputs[i], options.output_shapes[i]);
    }
    for (size_t i = 0; i < entry.outputs.size(); ++i) {
      const Tensor& output = entry.outputs[i];
      const uint64_t size_bytes = values.output_bytes(output);
      require_room(output, options.outputs[i], size_bytes);
      if (options.outputs[i].data && size_bytes != 0 && size_bytes <= kStagedBytes) {
        queue.read(run.memory(), output.arena_offset, size_bytes, options.outputs[i].data);
      }
    }
    queue.finish();
  }
  for (size_t i = 0; i < entry.guards.size(); ++i) {
    if (guard_values[i] != 0)
      fail(FLASHMEM_INVALID_ARGUMENT, "%s", entry.guards[i].message.c_str());
  }
  for (size_t i = 0; i < entry.outputs.size(); ++i) {
    const uint64_t size_bytes = values.output_bytes(entry.outputs[i]);
    if (!options.outputs[i].data || size_bytes <= kStagedBytes) continue;
    const uint64_t offset = entry.outputs[i].arena_offset;
    auto* data = static_cast<uint8_t*>(options.outputs[i].data);
    move_in_pieces(
        lock, run, streamer, size_bytes, [&](uint64_t at, uint64_t piece_bytes, Staging& staging) {
          queue.download(run.memory(), offset + at, piece_bytes, staging.memory(), staging.data());
          std::memcpy(data + at, staging.data(), piece_bytes);
        });
  }
}

}  // namespace flashmem
