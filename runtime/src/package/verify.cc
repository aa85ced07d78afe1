// After verify() returns, every index and range in a program can be used without a check.
#include <algorithm>

#include "package/program.h"

namespace flashmem {
namespace {

bool fits(uint64_t offset, uint64_t count, uint64_t item_bytes, uint64_t limit) {
  return offset <= limit && count <= (limit - offset) / item_bytes;
}

bool is_one_integer(const Tensor& tensor) {
  return !tensor.varies() && tensor.size_bytes == tensor.element_bytes && tensor.dtype[0] != 'f';
}

class Verifier {
 public:
  Verifier(const Program& program, uint64_t data_end, const char* name)
      : program_(program), data_end_(data_end), name_(name) {}

  void run() const {
    check_paging();
    check_plan(program_.plan);
    require(program_.chunk_bytes % kAlignmentBytes == 0, "the chunk size cannot be",
            program_.chunk_bytes);
    check_kernels();
    for (const SlotClass& slot_class : program_.slot_classes) check_class(slot_class);
    for (const Page& page : program_.pages) check_page(page);
    for (size_t table = 0; table < program_.tables.size(); ++table) check_table(table);
    check_state();
    for (const Attachment& attachment : program_.attachments) {
      require(in_file(attachment.file_offset, attachment.size_bytes, 1),
              "an attachment does not fit at offset", attachment.file_offset);
    }
    require(!program_.entries.empty(), "the number of entries is", 0);
    for (const Entry& entry : program_.entries) {
      check_values(entry);
      check_arena(entry);
      for (const Step& step : entry.steps) check_step(entry, step);
      for (const Visit& visit : entry.visits) {
        require(visit.last_launch < entry.launches.size(),
                "a visit is out of order or range for page", visit.page);
      }
      check_stretches(entry);
      for (size_t number = 0; number < entry.step_count(); ++number) {
        const Step step = entry.step(number);
        for (uint32_t i = 0; step.launches() && i < step.count; ++i) {
          check_launch(entry, step.first_launch + i, step.lanes);
        }
      }
    }
    for (const SlotClass& slot_class : program_.scratch) {
      require(slot_class.format != Format::kBuffer, "a scratch image is a buffer of",
              slot_class.size_bytes);
    }
  }

  void check_paging() const {
    require(program_.chunk_bytes != 0, "the chunk size cannot be", 0);
    for (const Page& page : program_.pages) {
      require(page.slot_class < program_.slot_classes.size(), "there is no slot class",
              page.slot_class);
    }
    check_sets();
    for (const Table& table : program_.tables) {
      require(table.row_bytes != 0, "a table does not fit at offset", table.file_offset);
    }
    std::vector<uint64_t> free_from(program_.pages.size());
    for (const Entry& entry : program_.entries) {
      check_visits(entry, free_from);
      for (const Lookup& lookup : entry.lookups) {
        require(lookup.table < program_.tables.size(), "there is no table", lookup.table);
        require(lookup.input < entry.inputs.size(), "there is no input", lookup.input);
      }
    }
  }

  void check_plan(const Plan& plan) const {
    std::vector<bool> listed(program_.first_chosen());
    require(plan.keep_order.size() == listed.size(), "the keep order cannot have length",
            plan.keep_order.size());
    for (const uint32_t page : plan.keep_order) {
      require(page < listed.size() && !listed[page], "the keep order cannot list page", page);
      listed[page] = true;
    }
    for (const uint32_t step : plan.stream_order) {
      require(step <= program_.slot_classes.size(), "the stream order cannot have step", step);
    }
  }

 private:
  void require(bool holds, const char* what, uint64_t value) const {
    if (!holds) fail_damaged(name_, what, value);
  }

  bool in_file(uint64_t offset, uint64_t count, uint64_t item_bytes) const {
    return offset >= kAlignmentBytes && offset % kAlignmentBytes == 0 &&
           fits(offset, count, item_bytes, data_end_);
  }

  void check_sets() const {
    const std::vector<Page>& pages = program_.pages;
    size_t next = program_.first_chosen();
    require(next <= pages.size(), "there is no page", next);
    std::vector<bool> is_visited(program_.slot_classes.size());
    for (size_t page = 0; page < next; ++page) is_visited[pages[page].slot_class] = true;
    for (const PageSet& set : program_.sets) {
      require(set.first_page == next && set.members != 0 && set.members <= kMaxMembers &&
                  set.members <= pages.size() - next,
              "a set cannot start at page", set.first_page);
      const uint32_t slot_class = pages[next].slot_class;
      for (; next < set.first_page + set.members; ++next) {
        require(pages[next].slot_class == slot_class && !is_visited[slot_class],
                "a set cannot have the class of page", next);
      }
    }
    require(next == pages.size(), "no set holds page", next);
  }

  void check_kernels() const {
    std::vector<std::string_view> names;
    names.reserve(program_.kernels.size());
    for (const Kernel& kernel : program_.kernels) {
      require(!kernel.name.empty() && kernel.apis() != 0 && kernel.apis() == program_.apis() &&
                  kernel.group_size != 0,
              "a name, source or group size is missing from kernel", names.size());
      names.emplace_back(kernel.name);
    }
    std::sort(names.begin(), names.end());
    require(std::adjacent_find(names.begin(), names.end()) == names.end(),
            "a name repeats among its kernels, which number", names.size());
  }

  void check_class(const SlotClass& slot_class) const {
    require((slot_class.format == Format::kBuffer) == (slot_class.width_texels == 0) &&
                program_.chunk_bytes % slot_class.row_bytes() == 0,
            "a slot class cannot have width", slot_class.width_texels);
    require(slot_class.size_bytes != 0 && slot_class.size_bytes % slot_class.row_bytes() == 0,
            "a slot class cannot have capacity", slot_class.size_bytes);
  }

  void check_page(const Page& page) const {
    const SlotClass& slot_class = program_.slot_classes[page.slot_class];
    require(page.size_bytes != 0 && page.size_bytes <= slot_class.size_bytes &&
                page.size_bytes % slot_class.row_bytes() == 0,
            "a page does not suit its class with size", page.size_bytes);
    require(in_file(page.file_offset, page.size_bytes, 1), "a page does not fit at offset",
            page.file_offset);
    require(page.checksums.size() == (page.size_bytes - 1) / program_.chunk_bytes + 1,
            "a page's checksums cannot number", page.checksums.size());
  }

  void check_table(size_t number) const {
    const Table& table = program_.tables[number];
    const TablePages* paged = program_.pages_of(number);
    const uint64_t stored_bytes = kRowChecksumBytes + (paged ? 0 : table.row_bytes);
    require(in_file(table.file_offset, table.rows, stored_bytes), "a table does not fit at offset",
            table.file_offset);
    if (!paged) return;
    uint64_t rows_left = table.rows;
    for (const uint32_t page : paged->pages) {
      require(page < program_.pages.size(), "there is no page", page);
      const uint64_t rows = std::min(rows_left, paged->rows_per_page);
      require(rows != 0 && fits(0, rows, table.row_bytes, program_.pages[page].size_bytes),
              "a table's rows do not suit page", page);
      rows_left -= rows;
    }
    require(rows_left == 0, "a table has rows in no page, which number", rows_left);
  }

  void check_state() const {
    uint64_t total_bytes = 0;
    for (const uint64_t size_bytes : program_.state_parts) {
      require(size_bytes != 0, "a part of the state cannot have size", 0);
      total_bytes += size_bytes;
    }
    require(total_bytes == program_.state_bytes, "the state's parts cannot sum to", total_bytes);
  }

  void require_term(const Entry& entry, uint32_t term) const {
    require(term < entry.terms.size(), "there is no term", term);
  }

  void check_values(const Entry& entry) const {
    for (size_t i = 0; i < entry.variables.size(); ++i) {
      const Variable& variable = entry.variables[i];
      require(variable.low <= variable.high, "no value is in the range of variable", i);
      if (variable.origin == Origin::kStep) continue;
      require(variable.input < entry.inputs.size(), "there is no input", variable.input);
      const Tensor& input = entry.inputs[variable.input];
      require(variable.origin == Origin::kShape ? variable.axis < input.shape.size()
                                                : is_one_integer(input),
              "an input has no size or value for variable", i);
    }
    for (size_t i = 0; i < entry.terms.size(); ++i) {
      const Term& term = entry.terms[i];
      const auto a = static_cast<uint64_t>(term.a);
      if (term.operation == Operation::kVariable) {
        require(a < entry.variables.size(), "there is no variable", a);
      } else if (term.operation != Operation::kConstant) {
        require(a < i && term.b < i, "an operand is not earlier than term", i);
      }
    }
    for (const Live& live : entry.live) {
      if (live.groups == Live::kFixed) continue;
      require_term(entry, live.groups);
      require_term(entry, live.flops);
    }
  }

  void require_settable(const Entry& entry, uint32_t first, uint32_t count) const {
    require(fits(first, count, 1, entry.variables.size()), "a step runs out of variables from",
            first);
    for (uint32_t i = first; i < first + count; ++i) {
      require(entry.variables[i].origin == Origin::kStep, "a step cannot set variable", i);
    }
  }

  void check_step(const Entry& entry, const Step& step) const {
    switch (step.kind) {
      case StepKind::kLaunches:
        break;
      case StepKind::kLookUp:
        require(step.subject < entry.lookups.size(), "there is no lookup", step.subject);
        break;
      case StepKind::kReadBack:
        require_settable(entry, step.subject, step.count);
        require(step.count != 0 &&
                    fits(step.arena_offset, step.count, sizeof(int32_t), entry.arena_bytes),
                "a read-back is empty or leaves the arena from offset", step.arena_offset);
        break;
      case StepKind::kAssign:
        require_settable(entry, step.subject, 1);
        require_term(entry, step.term);
        break;
      case StepKind::kJump:
        require(step.subject <= entry.steps.size(), "there is no step", step.subject);
        require_term(entry, step.term);
        break;
      case StepKind::kRequire:
        require_term(entry, step.term);
        break;
      case StepKind::kChoose:
        require(step.subject < program_.sets.size(), "there is no set", step.subject);
        require(step.count != 0 && step.lanes != 0 && step.lanes <= kMaxLanes,
                "a choice has no launches, or lanes that number", step.lanes);
        require_settable(entry, step.variable,
                         program_.sets[step.subject].members + 2 + 2 * step.lanes);
        require_term(entry, step.term);
        break;
    }
  }

  // So that no page is pinned when a run jumps, and none is missing where it lands.
  void check_stretches(const Entry& entry) const {
    std::vector<uint32_t> cuts;
    for (const Step& step : entry.steps) {
      if (step.kind != StepKind::kJump) continue;
      cuts.insert(cuts.end(), {step.first_launch, entry.step(step.subject).first_launch});
    }
    std::sort(cuts.begin(), cuts.end());
    // A choice repeats its launches, so a visit can only span them all.
    std::vector<bool> repeats(entry.launches.size());
    for (const Step& step : entry.steps) {
      if (step.kind != StepKind::kChoose) continue;
      std::fill_n(repeats.begin() + step.first_launch, step.count, true);
    }
    for (const Visit& visit : entry.visits) {
      require(!repeats[visit.first_launch] && !repeats[visit.last_launch],
              "a visit begins or ends in a choice for page", visit.page);
      const auto cut = std::upper_bound(cuts.begin(), cuts.end(), visit.first_launch);
      require(cut == cuts.end() || *cut > visit.last_launch,
              "a visit spans a jump or its target for page", visit.page);
    }
  }

  void check_arena(const Entry& entry) const {
    for (const auto* tensors : {&entry.inputs, &entry.outputs}) {
      for (const Tensor& tensor : *tensors) {
        require(fits(tensor.arena_offset, tensor.size_bytes, 1, entry.arena_bytes),
                "a tensor leaves the arena from offset", tensor.arena_offset);
        require(!tensor.varies() || tensor.sizes.size() == tensor.shape.size(),
                "a tensor's sizes cannot number", tensor.sizes.size());
        for (const uint32_t term : tensor.sizes) require_term(entry, term);
      }
    }
    for (const Lookup& lookup : entry.lookups) {
      const Tensor& indices = entry.inputs[lookup.input];
      require(indices.dtype == "int32" || indices.dtype == "int64",
              "a lookup needs int32 or int64 in input", lookup.input);
      const uint64_t rows = indices.varies() ? 0 : indices.size_bytes / indices.element_bytes;
      require(fits(lookup.arena_offset, rows, program_.tables[lookup.table].row_bytes,
                   entry.arena_bytes),
              "a lookup leaves the arena from offset", lookup.arena_offset);
    }
    for (const Guard& guard : entry.guards) {
      require(fits(guard.arena_offset, 1, sizeof(int32_t), entry.arena_bytes),
              "a guard leaves the arena from offset", guard.arena_offset);
    }
  }

  // `free_from` is all zeros before and after.
  void check_visits(const Entry& entry, std::vector<uint64_t>& free_from) const {
    uint32_t previous = 0;
    for (const Visit& visit : entry.visits) {
      require(visit.page < program_.first_chosen(), "there is no page", visit.page);
      require(previous <= visit.first_launch && visit.first_launch <= visit.last_launch,
              "a visit is out of order or range for page", visit.page);
      require(visit.gate <= visit.first_launch, "a gate opens too late for page", visit.page);
      require(free_from[visit.page] <= visit.first_launch, "visits overlap for page", visit.page);
      free_from[visit.page] = uint64_t{visit.last_launch} + 1;
      previous = visit.first_launch;
    }
    for (const Visit& visit : entry.visits) free_from[visit.page] = 0;
  }

  void check_launch(const Entry& entry, size_t number, uint32_t lanes) const {
    const Launch& launch = entry.launches[number];
    require(launch.kernel < program_.kernels.size(), "there is no kernel", launch.kernel);
    require(launch.groups != 0, "there are no work groups in launch", number);
    for (uint32_t i = 0; i < launch.argument_count; ++i) {
      const auto [kind, value] = entry.arguments[launch.first_argument + i];
      if (kind == ArgumentKind::kState) {
        require(value < program_.state_parts.size(), "there is no state for launch", number);
      } else if (kind == ArgumentKind::kPage) {
        require(value < entry.visits.size() && entry.visits[value].first_launch <= number &&
                    number <= entry.visits[value].last_launch,
                "a page is used outside its visit by launch", number);
      } else if (kind == ArgumentKind::kChosen) {
        require(value < lanes, "there is no such lane for launch", number);
      } else if (kind == ArgumentKind::kScratch) {
        require(value < program_.scratch.size(), "there is no scratch image", value);
      } else if (kind == ArgumentKind::kView) {
        require(value >= 1 && value <= kViewFormats, "the arena has no such view for launch",
                number);
      } else if (kind == ArgumentKind::kTerm) {
        require_term(entry, value);
      } else if (kind == ArgumentKind::kInputScalar) {
        require(value < entry.inputs.size() && is_one_integer(entry.inputs[value]) &&
                    entry.inputs[value].dtype != "bool",
                "a scalar is not a one-element integer input in launch", number);
      }
    }
  }

  const Program& program_;
  uint64_t data_end_;
  const char* name_;
};

}  // namespace

void verify(const Program& program, uint64_t data_end, const char* name) {
  Verifier(program, data_end, name).run();
}

void verify_paging(const Program& program, const char* name) {
  Verifier(program, 0, name).check_paging();
}

void verify_plan(const Program& program, const Plan& plan, const char* name) {
  Verifier(program, 0, name).check_plan(plan);
}

}  // namespace flashmem
