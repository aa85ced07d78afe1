// libFuzzer target for the package reader, the verifier, the division of a budget, the checks of a
// run's arguments and the evaluation of terms.
//
// A mutation never gets past a checksum, so the input is read as a whole file, and then as the
// program, in each version, of a file whose checksums hold.
#include <cstdlib>
#include <random>

#include "base/checksum.h"
#include "base/error.h"
#include "memory/allotment.h"
#include "package/arguments.h"

using namespace flashmem;

namespace {

constexpr uint64_t kMostInputBytes = 16 << 10;
constexpr int kMostSteps = 200;

void insist(bool holds) {
  if (!holds) std::abort();
}

template <typename Body>
void expect_only(flashmem_status status, Body body) {
  try {
    body();
  } catch (const Error& error) {
    insist(error.status() == status);
  }
}

void allot(const Package& package, uint64_t room_bytes) {
  Allotment allotment(package.program, package.needs, package.program.plan);
  allotment.plan_streaming(room_bytes, 4);
  allotment.plan_keeping(room_bytes, [](uint32_t page) { return page == 1; });
  allotment.plan_caching(room_bytes);
  uint64_t total_bytes = allotment.staging_chunks() * package.needs.staging_bytes;
  for (size_t i = 0; i < package.needs.classes.size(); ++i) {
    total_bytes +=
        (allotment.slots(i) + allotment.cache_slots(i)) * package.needs.classes[i].slot_bytes;
  }
  for (uint32_t page = 0; page < package.program.first_chosen(); ++page) {
    if (allotment.keeps(page)) total_bytes += package.needs.kept_bytes[page];
  }
  insist(total_bytes == allotment.total_bytes() && total_bytes <= room_bytes);
}

// A run with made-up arguments, on a device that answers every read-back at random.
class Rehearsal {
 public:
  Rehearsal(const Package& package, size_t entry, uint64_t seed)
      : package_(package),
        entry_(package.program.entries[entry]),
        least_(package.min_tensors(entry)),
        random_(seed) {
    for (const Tensor& input : entry_.inputs) add_input(input);
    for (const Tensor& output : entry_.outputs) {
      shapes_.emplace_back(output.shape.size());
      buffers_.push_back({nullptr, 0});
    }
    for (std::vector<uint64_t>& shape : shapes_) starts_.push_back(shape.data());
    const size_t inputs = entry_.inputs.size();
    options_.entry = entry;
    options_.inputs = buffers_.data();
    options_.input_count = inputs;
    options_.outputs = buffers_.data() + inputs;
    options_.output_count = entry_.outputs.size();
    options_.input_shapes = starts_.data();
    options_.output_shapes = starts_.data() + inputs;
  }

  void run() {
    predict_output_shapes(package_, options_);
    check_arguments(package_, options_);
    for (size_t i = 0; i < entry_.inputs.size(); ++i) {
      const uint64_t size_bytes = input_bytes(entry_, options_, i);
      insist(size_bytes <= buffers_[i].size_bytes && in_arena(entry_.inputs[i], size_bytes));
    }
    std::vector<int64_t> storage(entry_.value_count());
    const Values values(entry_, storage.data());
    values.start(options_);
    size_t next = 0;
    for (int taken = 0; taken < kMostSteps && next < entry_.step_count(); ++taken) {
      next = take_step(values, next);
    }
    for (size_t i = 0; i < entry_.outputs.size(); ++i) {
      const size_t number = entry_.inputs.size() + i;
      std::vector<uint64_t> live(shapes_[number].size());
      insist(in_arena(entry_.outputs[i], values.output_bytes(entry_.outputs[i], live.data())));
      for (size_t axis = 0; axis < live.size(); ++axis) {  // The forecast held.
        insist(least_[number].shape[axis] <= live[axis] && live[axis] <= shapes_[number][axis]);
      }
    }
  }

 private:
  bool in_arena(const Tensor& tensor, uint64_t size_bytes) const {
    return size_bytes <= entry_.arena_bytes - tensor.arena_offset;
  }

  // Mostly what the entry takes, so that the run gets somewhere.
  void add_input(const Tensor& input) {
    const uint64_t* least = least_[shapes_.size()].shape;
    std::vector<uint64_t>& shape = shapes_.emplace_back(input.shape);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = least[axis] + choice_ % (shape[axis] - least[axis] + 1);
      if (random_() % 32 == 0) shape[axis] = random_() >> random_() % 64;
    }
    std::vector<uint8_t>& data =
        data_.emplace_back(std::min(dense_bytes(input, shape.data()), kMostInputBytes));
    if (!data.empty()) data[random_() % 2 * (data.size() - 1)] = random_() >> random_() % 64;
    buffers_.push_back({data.data(), data.size()});
  }

  size_t take_step(const Values& values, size_t number) {
    const Step step = entry_.step(number);
    if (step.kind == StepKind::kJump && values.term(step.term) == 0) return step.subject;
    if (step.kind == StepKind::kAssign) values.assign(step.subject, values.term(step.term));
    if (step.kind == StepKind::kRequire) entry_.messages.at(step.subject);
    if (step.kind == StepKind::kLookUp) {
      const Lookup& lookup = entry_.lookups[step.subject];
      const uint64_t rows = count_rows(package_.program, entry_, lookup, options_);
      insist(lookup.arena_offset + rows * package_.program.tables[lookup.table].row_bytes <=
             entry_.arena_bytes);
      check_last_row(lookup.table);
    }
    if (step.kind == StepKind::kReadBack) {
      insist(step.count <= package_.read_back_count);
      const std::vector<int32_t> answers(step.count, static_cast<int32_t>(random_() % 3));
      values.assign(step.subject, answers.data(), step.count);
    }
    for (uint32_t i = 0; step.kind == StepKind::kLaunches && i < step.count; ++i) {
      launch(values, step.first_launch + i, step.horizon);
    }
    return number + 1;
  }

  void check_last_row(uint32_t number) const {
    const Table& table = package_.program.tables[number];
    const TablePages* paged = package_.program.pages_of(number);
    if (!paged) return;
    const uint64_t row = table.rows - 1;
    const Page& page = package_.program.pages.at(paged->pages.at(row / paged->rows_per_page));
    insist((row % paged->rows_per_page + 1) * table.row_bytes <= page.size_bytes);
  }

  void launch(const Values& values, uint32_t number, uint32_t horizon) {
    const Launch& launch = entry_.launches.at(number);
    if (!entry_.live.empty() && entry_.live[number].groups != Live::kFixed) {
      choice_ ^= values.term(entry_.live[number].groups) ^ values.term(entry_.live[number].flops);
    }
    for (uint32_t i = 0; i < launch.argument_count; ++i) {
      const auto [kind, value] = entry_.arguments[launch.first_argument + i];
      if (kind == ArgumentKind::kTerm) choice_ ^= values.term(value);
      if (kind == ArgumentKind::kState) insist(value < package_.program.state_parts.size());
      if (kind == ArgumentKind::kPage) insist(entry_.visits[value].last_launch < horizon);
    }
  }

  const Package& package_;
  const Entry& entry_;
  const flashmem_tensor_info* least_;
  std::mt19937_64 random_;
  volatile uint64_t choice_ = random_();  // Shared by all axes, so that inputs tend to agree.
  std::vector<std::vector<uint64_t>> shapes_;
  std::vector<uint64_t*> starts_;
  std::vector<std::vector<uint8_t>> data_;
  std::vector<flashmem_buffer> buffers_;
  flashmem_run_options options_{};
};

void exercise(std::string_view bytes, const Header& header) {
  const Package package(bytes, header, "fuzz");
  for (const uint64_t extra_bytes :
       {uint64_t{0}, package.needs.all_page_bytes / 2, uint64_t{1} << 62}) {
    allot(package, package.needs.min_stream_bytes() + extra_bytes);
  }
  const uint64_t seed = checksum(bytes.data(), bytes.size());
  for (size_t entry = 0; entry < package.program.entries.size(); ++entry) {
    expect_only(FLASHMEM_INVALID_ARGUMENT, [&] { Rehearsal(package, entry, seed).run(); });
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  expect_only(FLASHMEM_BAD_PACKAGE, [&] {
    const auto source = Source::open({sizeof(flashmem_source), nullptr, data, 0, size, -1, 0});
    const Header header = read_header(*source);
    exercise(read_program_bytes(*source, header), header);
  });
  for (uint64_t version = 1; version <= kLatestVersion; ++version) {
    expect_only(FLASHMEM_BAD_PACKAGE, [&] {
      exercise({reinterpret_cast<const char*>(data), size}, {version, uint64_t{1} << 40, size, 0});
    });
  }
  return 0;
}
