// A package's program, as docs/format.md specifies it. Immutable once read, and verified by then.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/format.h"
#include "flashmem.h"

namespace flashmem {

constexpr uint64_t kAlignmentBytes = 16 << 10;
constexpr uint64_t kRowChecksumBytes = 8;
constexpr uint64_t kMaxStagingChunks = 16;
constexpr uint32_t kMaxMembers = 1024;  // Of a set.
constexpr uint32_t kMaxLanes = 16;
// In a stream order, this adds a staging chunk, and any other step a slot of the class before it.
constexpr uint32_t kStagingStep = 0;

enum class ArgumentKind : uint8_t {
  kScalar,
  kArena,
  kState,
  kPage,
  kInputScalar,
  kScratch,
  kTerm,
  kChosen,
  kView  // The arena as texels of the Format in `value`.
};
enum class Origin : uint8_t { kShape, kValue, kStep };
enum class Operation : uint8_t {
  kConstant,
  kVariable,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMin,
  kMax,
  kLess
};
enum class StepKind : uint8_t { kLaunches, kLookUp, kReadBack, kAssign, kJump, kRequire, kChoose };

struct Kernel {
  // Of the program's bytes, which are freed after the build.
  struct Span {
    uint32_t offset;
    uint32_t size;
  };

  uint32_t apis() const {
    return (source.size ? FLASHMEM_API_OPENCL : 0) | (shader.size ? FLASHMEM_API_VULKAN : 0);
  }

  std::string name;
  Span source;  // OpenCL C, or empty.
  uint32_t group_size;
  uint64_t local_bytes;
  Span shader;  // SPIR-V, or empty.
};

using SlotClass = Extent;

struct Page {
  uint32_t slot_class;
  uint64_t file_offset;
  uint64_t size_bytes;
  std::vector<uint64_t> checksums;
};

// Pages of one class that a run chooses among, such as a layer's experts.
struct PageSet {
  uint32_t first_page;
  uint32_t members;
};

struct Table {
  uint64_t file_offset;
  uint64_t rows;
  uint64_t row_bytes;
};

// Where a table's rows lie. With pages, its own offset is that of the rows' checksums.
struct TablePages {
  std::vector<uint32_t> pages;
  uint64_t rows_per_page;
};

struct Attachment {
  std::string name;
  uint64_t file_offset;
  uint64_t size_bytes;
  uint64_t checksum;
};

struct Variable {
  std::string name;
  int64_t low;
  int64_t high;
  Origin origin;
  uint32_t input;
  uint32_t axis;
  std::string message;
};

struct Term {
  Operation operation;
  uint32_t b;
  int64_t a;
};

struct Tensor {
  std::string name;
  std::string_view dtype;       // Of a literal, so it ends with a NUL.
  std::vector<uint64_t> shape;  // With `sizes`, their bounds.
  std::vector<uint32_t> sizes;  // A term for each axis, or none.
  uint64_t arena_offset;
  uint64_t element_bytes;
  uint64_t size_bytes;  // With `sizes`, the most that both its bounds and the arena allow.
  bool on_host = false;

  bool varies() const { return !sizes.empty(); }
};

struct Lookup {
  uint32_t table;
  uint32_t input;
  uint64_t arena_offset;
};

struct Guard {
  uint64_t arena_offset;
  std::string message;
};

struct Visit {
  uint32_t page;
  uint32_t first_launch;
  uint32_t last_launch;
  uint32_t gate = 0;  // Its page is not uploaded until the launches before this one have run.
};

struct Argument {
  ArgumentKind kind;
  uint32_t value;
};

struct Launch {
  uint32_t kernel;
  uint32_t groups;
  uint64_t flops;
  uint32_t first_argument;  // Into the entry's arguments.
  uint32_t argument_count;
};

// The terms that give a launch's figures at the live sizes.
struct Live {
  static constexpr uint32_t kFixed = UINT32_MAX;
  uint32_t groups = kFixed;
  uint32_t flops = kFixed;
};

struct Step {
  static constexpr uint32_t kNoJump = UINT32_MAX;

  bool launches() const { return kind == StepKind::kLaunches || kind == StepKind::kChoose; }

  StepKind kind;
  uint32_t subject = 0;  // The lookup, first variable, step to jump to, message or set.
  uint32_t term = 0;
  uint32_t count = 0;  // Of launches, or of variables to read back.
  uint64_t arena_offset = 0;
  // Of a choice: its first variable, and how many members its launches take at once.
  uint32_t variable = 0;
  uint32_t lanes = 0;
  uint32_t whole_members = 0;  // How many they take of a whole set, with no counts. 0: they cannot.
  uint32_t first_launch = 0;   // How many launches the steps before it hold.
  uint32_t horizon = kNoJump;  // The same count for the next jump, which may be this step.
  bool precedes_choice = false;  // It is a choice, or one comes later.
};

struct Entry {
  // An entry that stores no steps, as all of version 1, makes every lookup and then every launch.
  size_t step_count() const { return steps.empty() ? lookups.size() + 1 : steps.size(); }
  // Any number from step_count() on gives the end: no launches, after all the others.
  Step step(size_t number) const {
    const auto all = static_cast<uint32_t>(launches.size());
    if (number >= step_count()) {
      Step end{StepKind::kLaunches};
      end.first_launch = all;
      return end;
    }
    if (!steps.empty()) return steps[number];
    if (number < lookups.size()) return {StepKind::kLookUp, static_cast<uint32_t>(number)};
    return {StepKind::kLaunches, 0, 0, all};
  }
  size_t value_count() const { return variables.size() + terms.size(); }
  const char* alias() const { return aliases.empty() ? "" : aliases[0].c_str(); }

  std::string name;
  uint64_t arena_bytes;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<Lookup> lookups;
  std::vector<Guard> guards;
  std::vector<Visit> visits;
  std::vector<Launch> launches;
  std::vector<Argument> arguments;
  std::vector<uint32_t> departures;  // Visit numbers, sorted by last launch.
  std::vector<Live> live;            // By launch, or empty if all are fixed.
  std::vector<Variable> variables;
  std::vector<Term> terms;
  std::vector<Step> steps;
  std::vector<std::string> messages;  // Of the steps that require something.
  std::vector<std::string> aliases;   // At most one. A string would outgrow version 1's charge.
};

// Its gates are in the visits.
struct Plan {
  uint64_t lookahead_bytes;
  std::vector<uint32_t> keep_order;
  bool planned;  // The stream order, and not the lookahead, says how to spend a budget.
  std::vector<uint32_t> stream_order;
};

struct Program {
  // Null if the table's rows lie beside their checksums.
  const TablePages* pages_of(size_t table) const {
    return table_pages.empty() || table_pages[table].pages.empty() ? nullptr : &table_pages[table];
  }

  // The pages from this one on are in sets, and those before it are visited.
  size_t first_chosen() const { return sets.empty() ? pages.size() : sets[0].first_page; }
  size_t chosen_pages() const { return pages.size() - first_chosen(); }

  // Of a slot that holds this page and no other.
  Extent extent_of(const Page& page) const {
    Extent own = slot_classes[page.slot_class];
    own.size_bytes = page.size_bytes;
    return own;
  }

  // The flashmem_api values that it runs on, together. With no kernels, that is OpenCL's.
  uint32_t apis() const {
    return kernels.empty() ? uint32_t{FLASHMEM_API_OPENCL} : kernels[0].apis();
  }

  // Calls `visit` with each launch of a kernel, and its arguments.
  template <typename Visitor>
  void for_each_launch(size_t kernel, Visitor visit) const {
    for (const Entry& entry : entries) {
      for (const Launch& launch : entry.launches) {
        if (launch.kernel == kernel) visit(launch, entry.arguments.data() + launch.first_argument);
      }
    }
  }

  std::string target;
  uint64_t weight_bytes;
  uint64_t chunk_bytes;
  uint64_t state_bytes;
  uint64_t prelude_offset;
  uint64_t prelude_bytes;
  std::vector<Kernel> kernels;
  std::vector<SlotClass> slot_classes;
  std::vector<Page> pages;
  std::vector<Table> tables;
  std::vector<TablePages> table_pages;  // By table, or empty. Version 1's charge has no room.
  std::vector<Entry> entries;
  Plan plan;
  std::vector<SlotClass> scratch;
  bool half_arithmetic;
  std::vector<uint64_t> state_parts;  // The size of each of a state's buffers.
  uint64_t reserved_bytes;
  std::vector<Attachment> attachments;
  std::vector<PageSet> sets;
  uint64_t launch_flops;  // Unless 0, a launch with more goes in parts.
  uint64_t identity;      // A checksum of every field but the plan and the options.
  // What the budget is charged for all of the above. It is the same under every plan.
  uint64_t heap_bytes;
};

// Checks each number's own range. `name` is for messages.
Program decode(std::string_view bytes, uint64_t version, const char* name);
// Checks every relation between the records. Pages, tables and attachments must end by `data_end`.
void verify(const Program& program, uint64_t data_end, const char* name);
// The parts of that on which the division of a budget relies, for a planner's sketch of a program.
void verify_paging(const Program& program, const char* name);
void verify_plan(const Program& program, const Plan& plan, const char* name);
[[noreturn]] void fail_damaged(const char* name, const char* what, uint64_t value);

}  // namespace flashmem
