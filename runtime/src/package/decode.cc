// Turns the bytes of a program, of any format version, into today's records.
#include <algorithm>
#include <cinttypes>
#include <numeric>
#include <optional>
#include <tuple>

#include "base/checksum.h"
#include "base/error.h"
#include "package/fields.h"
#include "package/terms.h"

namespace flashmem {
namespace {

// With sizes this small and fewer than 2^26 records, no sum of sizes overflows.
constexpr uint64_t kMaxSizeBytes = uint64_t{1} << 36;
constexpr uint64_t kMaxChunkBytes = 64 << 20;
constexpr uint64_t kMallocOverheadBytes = 32;
constexpr std::string_view kProgramSection = "program";
// The needed sections that only name a feature, and that this release has.
constexpr std::string_view kFeatures[] = {"integer images", "state parts",  "tables in pages",
                                          "chosen pages",   "Vulkan alone", "arena views"};
// Version 1 has no field for half arithmetic. Its prelude has this.
constexpr std::string_view kHalfPragma = "#pragma OPENCL EXTENSION cl_khr_fp16";

constexpr std::pair<std::string_view, uint64_t> kDtypes[] = {
    {"bool", 1},    {"int8", 1},  {"uint8", 1},  {"float16", 2}, {"int16", 2}, {"uint16", 2},
    {"float32", 4}, {"int32", 4}, {"uint32", 4}, {"int64", 8},   {"uint64", 8}};

// A package's smallest budget must not move between releases, so a record that has grown is still
// charged at its size in version 1. The rest of its charge covers the growth: a tensor pays for a
// dtype that it does not allocate, and an entry for more overhead than its nine blocks have, and
// for two tensor descriptions that it does not have (see package.cc).
struct ChargedTensor {
  std::string name, dtype;
  std::vector<uint64_t> shape;
  uint64_t numbers[3];
};
struct ChargedEntry {
  std::string name;
  uint64_t arena_bytes;
  std::vector<uint64_t> lists[8];
};
static_assert(sizeof(Tensor) <= sizeof(ChargedTensor) + kMallocOverheadBytes);
static_assert(sizeof(Entry) + sizeof(size_t) <=
              sizeof(ChargedEntry) + 9 * sizeof(size_t) + 2 * sizeof(flashmem_tensor_info));

template <typename T>
constexpr size_t kChargedBytes = sizeof(T);
template <>
constexpr size_t kChargedBytes<Tensor> = sizeof(ChargedTensor);
template <>
constexpr size_t kChargedBytes<Entry> = sizeof(ChargedEntry);

// Braced initialisers are evaluated left to right, so each record below reads its fields in order.
class Decoder : private FieldReader {
 public:
  using FieldReader::FieldReader;

  Program run() {
    if (version() == 1) {
      Program result = program();
      require_end();
      return result;
    }
    seek(find_program());
    return record([&] { return record([&] { return program(); }); });
  }

 private:
  // Every section is seen first: what a needed one brings would make the program look damaged.
  size_t find_program() {
    std::optional<size_t> found;
    for (size_t sections = count(4); sections > 0; --sections) {
      record([&] {
        const std::string_view section = view();
        const bool needed = number(1) != 0;
        if (section == kProgramSection) {
          if (found) fail_damaged(name(), "a second program section is at byte", at());
          found = at();
        } else if (needed && std::count(std::begin(kFeatures), std::end(kFeatures), section) == 0) {
          fail(FLASHMEM_BAD_PACKAGE,
               "%s needs '%.*s', which this release does not know; upgrade FlashMem, or compile "
               "the model again",
               name(), static_cast<int>(std::min<size_t>(section.size(), 200)), section.data());
        }
        return view();
      });
    }
    require_end();
    if (!found) fail_damaged(name(), "there is no program section before byte", at());
    return *found;
  }

  Program program() {
    Program program{};
    const size_t start = at();
    program.target = text();
    program.weight_bytes = number();
    program.chunk_bytes = number(kMaxChunkBytes);
    program.state_bytes = size();
    const std::string_view prelude = view();
    program.prelude_bytes = prelude.size();
    program.prelude_offset = at() - prelude.size();
    program.kernels = records(4, [&] { return kernel(); });
    program.slot_classes = records(3, [&] {
      return SlotClass{choice(version() == 1 ? Format::kUnorm8 : Format::kUint32), index(), size()};
    });
    program.pages = records(5, [&] { return page(); });
    program.tables = records(4, [&] { return table(program); });
    heap_bytes_ += 2 * program.table_pages.size() * sizeof(TablePages);
    program.entries = records(8, [&] { return entry(); });
    program.identity = checksum_since(start, 0);
    program.plan = record([&] { return plan(program); });
    view();  // The compiler's options.
    const size_t after_options = at();
    program.scratch = list(1, [&] {
      const uint32_t slot_class = index();
      if (slot_class >= program.slot_classes.size()) {
        fail_damaged(name(), "a scratch image has no slot class", slot_class);
      }
      return program.slot_classes[slot_class];
    });
    program.half_arithmetic =
        version() == 1 ? prelude.find(kHalfPragma) != prelude.npos : number(1) != 0;
    if (version() > 1) {
      program.state_parts = list(1, [&] { return size(); });
      program.reserved_bytes = size();
      program.attachments = records(4, [&] {
        return Attachment{text(), number(), size(), number()};
      });
      program.sets = records(2, [&] { return PageSet{index(), index()}; });
      program.launch_flops = has_more() ? number() : 0;
    }
    if (program.state_parts.empty() && program.state_bytes != 0) {
      program.state_parts.push_back(program.state_bytes);
    }
    program.identity = checksum_since(after_options, program.identity);
    program.heap_bytes = heap_bytes_;
    return program;
  }

  uint64_t checksum_since(size_t start, uint64_t seed) const {
    return checksum(since(start).data(), since(start).size(), seed);
  }

  uint32_t index() { return static_cast<uint32_t>(number(INT32_MAX)); }
  uint64_t size() { return number(kMaxSizeBytes); }

  std::string_view charged_view() {
    const std::string_view value = view();
    if (value.find('\0') != value.npos) fail_damaged(name(), "a name has a NUL before byte", at());
    heap_bytes_ += value.size() + kMallocOverheadBytes;
    return value;
  }
  std::string text() { return std::string(charged_view()); }

  template <typename T>
  void reserve(std::vector<T>& items, size_t length) {
    items.reserve(length);
    heap_bytes_ += length * kChargedBytes<T> + kMallocOverheadBytes;
  }

  template <typename Read>
  std::vector<std::invoke_result_t<Read>> list(size_t least_item_bytes, Read read) {
    std::vector<std::invoke_result_t<Read>> items;
    const size_t length = count(least_item_bytes);
    reserve(items, length);
    while (items.size() < length) items.push_back(read());
    return items;
  }

  template <typename Read>
  std::vector<std::invoke_result_t<Read>> records(size_t least_item_bytes, Read read) {
    return list(least_item_bytes, [&] { return record(read); });
  }

  Kernel::Span span() {
    const size_t size = view().size();
    return {static_cast<uint32_t>(at() - size), static_cast<uint32_t>(size)};
  }

  Kernel kernel() {
    return Kernel{text(), span(), index(), size(),
                  version() > 1 && has_more() ? span() : Kernel::Span{}};
  }

  Page page() {
    Page page{index(), number(), size(), list(1, [&] { return number(); })};
    for (size_t names = count(1); names > 0; --names) view();
    return page;
  }

  Table table(Program& program) {
    const Table table{number(), size(), number(kMaxChunkBytes)};
    number();  // Each row is checked by itself, so the digest is not needed.
    if (version() > 1) program.table_pages.push_back({list(1, [&] { return index(); }), size()});
    return table;
  }

  Plan plan(Program& program) {
    Plan plan{number(), list(1, [&] { return index(); }), number() != 0, {}};
    const size_t steps = count(1);
    const size_t most_steps = program.pages.size() + kMaxStagingChunks;
    if (steps > most_steps) fail_damaged(name(), "the stream order cannot have length", steps);
    reserve(plan.stream_order, most_steps);
    while (plan.stream_order.size() < steps) plan.stream_order.push_back(index());

    const size_t entries = count(1);
    if (entries > program.entries.size()) fail_damaged(name(), "gates are for entries:", entries);
    for (size_t i = 0; i < entries; ++i) {
      std::vector<Visit>& visits = program.entries[i].visits;
      const size_t gates = count(1);
      if (gates != 0 && gates != visits.size()) fail_damaged(name(), "gates cannot number", gates);
      for (size_t visit = 0; visit < gates; ++visit) visits[visit].gate = index();
    }
    return plan;
  }

  Tensor tensor(uint64_t arena_bytes) {
    Tensor tensor{text(), charged_view(), list(1, [&] { return size(); }), {}, size(), 0, 0};
    if (version() > 1) {
      tensor.sizes = list(1, [&] { return index(); });
      tensor.on_host = number(1) != 0;
    }
    const auto* dtype =
        std::find_if(std::begin(kDtypes), std::end(kDtypes),
                     [&](const auto& known) { return known.first == tensor.dtype; });
    if (dtype == std::end(kDtypes)) fail_damaged(name(), "an unknown dtype precedes byte", at());
    std::tie(tensor.dtype, tensor.element_bytes) = *dtype;
    tensor.size_bytes = dense_bytes(tensor, tensor.shape.data());
    if (tensor.varies()) {
      const uint64_t room_bytes = arena_bytes - std::min(arena_bytes, tensor.arena_offset);
      tensor.size_bytes = std::min(tensor.size_bytes, room_bytes - room_bytes % dtype->second);
    }
    if (tensor.size_bytes > kMaxSizeBytes) {
      fail_damaged(name(), "a tensor is too large before byte", at());
    }
    return tensor;
  }

  // Calls `take` with each argument.
  template <typename Take>
  Launch launch(size_t first_argument, Live& live, Take take) {
    const Launch launch{index(), index(), number(), static_cast<uint32_t>(first_argument),
                        static_cast<uint32_t>(count(2))};
    const ArgumentKind last = version() == 1 ? ArgumentKind::kScratch : ArgumentKind::kView;
    for (uint32_t i = 0; i < launch.argument_count; ++i) {
      take(record([&] { return Argument{choice(last), index()}; }));
    }
    number(2);  // The operator class and the traffic are for the planner.
    number();
    if (version() > 1 && number(1) != 0) live = record([&] { return Live{index(), index()}; });
    return launch;
  }

  // Reads them twice, so that all of an entry's arguments take one exact allocation.
  void launches(Entry& entry) {
    const size_t start = at();
    size_t arguments = 0;
    Live any;
    for (size_t left = count(6); left > 0; --left) {
      record([&] { return launch(0, any, [&](Argument) { ++arguments; }); });
    }
    seek(start);
    reserve(entry.arguments, arguments);
    const bool has_live = any.groups != Live::kFixed;
    if (has_live) reserve(entry.live, count(6));
    seek(start);
    entry.launches = records(6, [&] {
      return launch(entry.arguments.size(), has_live ? entry.live.emplace_back() : any,
                    [&](Argument argument) { entry.arguments.push_back(argument); });
    });
  }

  Term term() {
    Term term{choice(Operation::kLess), 0, static_cast<int64_t>(number(INT64_MAX))};
    term.b = index();
    return term;
  }

  Step step(Entry& entry) {
    Step step{choice(StepKind::kChoose)};
    switch (step.kind) {
      case StepKind::kLaunches:
        step.count = index();
        break;
      case StepKind::kLookUp:
        step.subject = index();
        break;
      case StepKind::kReadBack:
        step.arena_offset = size();
        step.subject = index();
        step.count = index();
        break;
      case StepKind::kAssign:
        step.subject = index();
        step.term = index();
        break;
      case StepKind::kJump:
        step.term = index();
        step.subject = index();
        break;
      case StepKind::kRequire:
        step.term = index();
        step.subject = static_cast<uint32_t>(entry.messages.size());
        entry.messages.push_back(text());
        break;
      case StepKind::kChoose:
        step.count = index();
        step.subject = index();
        step.variable = index();
        step.lanes = index();
        step.term = index();
        step.whole_members = index();
        break;
    }
    return step;
  }

  void steps(Entry& entry) {
    entry.steps = records(3, [&] { return step(entry); });
    heap_bytes_ += 2 * entry.messages.size() * sizeof(std::string) + kMallocOverheadBytes;
    uint64_t launches = 0;
    for (Step& step : entry.steps) {
      step.first_launch = static_cast<uint32_t>(launches);
      if (step.launches()) launches += step.count;
    }
    if (!entry.steps.empty() && launches != entry.launches.size()) {
      fail_damaged(name(), "the steps do not cover the launches, which number",
                   entry.launches.size());
    }
    uint32_t horizon = Step::kNoJump;
    bool has_choice = false;
    for (auto step = entry.steps.rbegin(); step != entry.steps.rend(); ++step) {
      if (step->kind == StepKind::kJump) horizon = step->first_launch;
      step->horizon = horizon;
      has_choice |= step->kind == StepKind::kChoose;
      step->precedes_choice = has_choice;
    }
  }

  Entry entry() {
    Entry entry{};
    entry.name = text();
    entry.arena_bytes = size();
    entry.inputs = records(4, [&] { return tensor(entry.arena_bytes); });
    entry.outputs = records(4, [&] { return tensor(entry.arena_bytes); });
    entry.lookups = records(3, [&] { return Lookup{index(), index(), size()}; });
    entry.guards = records(2, [&] { return Guard{size(), text()}; });
    entry.visits = records(3, [&] { return Visit{index(), index(), index()}; });
    launches(entry);
    if (version() > 1) {
      entry.variables = records(8, [&] {
        return Variable{text(),  signed_number(), signed_number(), choice(Origin::kStep),
                        index(), index(),         text()};
      });
      entry.terms = records(4, [&] { return term(); });
      steps(entry);
      if (std::string alias = text(); !alias.empty()) {
        reserve(entry.aliases, 1);
        entry.aliases.push_back(std::move(alias));
      }
    }

    reserve(entry.departures, entry.visits.size());
    entry.departures.resize(entry.visits.size());
    std::iota(entry.departures.begin(), entry.departures.end(), 0);
    std::sort(entry.departures.begin(), entry.departures.end(), [&](uint32_t a, uint32_t b) {
      return entry.visits[a].last_launch < entry.visits[b].last_launch;
    });
    return entry;
  }

  uint64_t heap_bytes_ = 0;
};

}  // namespace

void fail_damaged(const char* name, const char* what, uint64_t value) {
  fail(FLASHMEM_BAD_PACKAGE, "%s is damaged: %s %" PRIu64 "; copy or compile it again", name, what,
       value);
}

Program decode(std::string_view bytes, uint64_t version, const char* name) {
  return Decoder(bytes, version, name).run();
}

}  // namespace flashmem
