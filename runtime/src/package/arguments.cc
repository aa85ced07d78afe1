#include "package/arguments.h"

#include <cinttypes>
#include <cstring>

#include "base/error.h"

namespace flashmem {
namespace {

const Entry& entry_of(const Package& package, const flashmem_run_options& options) {
  const std::vector<Entry>& entries = package.program.entries;
  if (options.entry >= entries.size()) {
    fail(FLASHMEM_INVALID_ARGUMENT, "%s has no entry %zu; choose from 0 to %zu",
         package.name.c_str(), options.entry, entries.size() - 1);
  }
  return entries[options.entry];
}

const uint64_t* input_shape(const Entry& entry, const flashmem_run_options& options, size_t input) {
  const uint64_t* given = options.input_shapes ? options.input_shapes[input] : nullptr;
  return given ? given : entry.inputs[input].shape.data();
}

[[noreturn]] void fail_axis(const Tensor& input, size_t axis, uint64_t size, Range range) {
  if (range.low == range.high) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "input '%s' has size %" PRIu64 " on axis %zu and the package was compiled for %" PRId64
         "; reshape or pad it, or compile again with that shape",
         input.name.c_str(), size, axis, range.low);
  }
  fail(FLASHMEM_INVALID_ARGUMENT,
       "input '%s' has size %" PRIu64 " on axis %zu and the package takes %" PRId64 " to %" PRId64
       "; give a size in that range, or compile again with a wider one",
       input.name.c_str(), size, axis, range.low, range.high);
}

int64_t in_range(const Entry& entry, const Variable& variable, int64_t value) {
  if (variable.low <= value && value <= variable.high) return value;
  if (!variable.message.empty()) fail(FLASHMEM_INVALID_ARGUMENT, "%s", variable.message.c_str());
  if (variable.origin == Origin::kShape) {
    fail_axis(entry.inputs[variable.input], variable.axis, static_cast<uint64_t>(value),
              {variable.low, variable.high});
  }
  if (variable.origin == Origin::kValue) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "input '%s' is %" PRId64 " and the package takes %" PRId64 " to %" PRId64
         "; give a value in that range, or compile again with a wider one",
         entry.inputs[variable.input].name.c_str(), value, variable.low, variable.high);
  }
  fail(FLASHMEM_INVALID_ARGUMENT,
       "with these inputs '%s' becomes %" PRId64 " and the package allows %" PRId64 " to %" PRId64
       "; give other inputs, or compile again with a larger bound",
       variable.name.c_str(), value, variable.low, variable.high);
}

int64_t first_value(const Entry& entry, const Variable& variable,
                    const flashmem_run_options& options) {
  const uint32_t input = variable.input;
  if (variable.origin == Origin::kStep) return variable.low;
  if (variable.origin == Origin::kValue) {
    return in_range(entry, variable, read_integer(entry.inputs[input], options.inputs[input], 0));
  }
  const uint64_t size = input_shape(entry, options, input)[variable.axis];
  return in_range(entry, variable, static_cast<int64_t>(std::min<uint64_t>(size, INT64_MAX)));
}

void check_count(const char* what, size_t wanted, const flashmem_buffer* buffers, size_t count) {
  if (count == wanted && (count == 0 || buffers)) return;
  fail(FLASHMEM_INVALID_ARGUMENT, "the run gives %zu %ss and the entry has %zu; give one for each",
       buffers ? count : 0, what, wanted);
}

void check_buffer(const char* what, const Tensor& tensor, const flashmem_buffer& buffer,
                  uint64_t size_bytes) {
  const uint64_t given_bytes = buffer.data ? buffer.size_bytes : 0;
  if (tensor.varies() ? given_bytes >= size_bytes : given_bytes == size_bytes) return;
  fail(FLASHMEM_INVALID_ARGUMENT,
       "%s '%s' has %" PRIu64 " bytes and must have %" PRIu64 "; check its shape and type", what,
       tensor.name.c_str(), given_bytes, size_bytes);
}

void require_in_arena(const char* what, const Tensor& tensor, uint64_t size_bytes) {
  if (size_bytes <= tensor.size_bytes) return;
  fail(FLASHMEM_INVALID_ARGUMENT,
       "%s '%s' takes %" PRIu64 " bytes at these sizes and the package has room for %" PRIu64
       "; give smaller inputs, or compile again for these sizes",
       what, tensor.name.c_str(), size_bytes, tensor.size_bytes);
}

// What is known of a run's terms before it begins.
class Forecast {
 public:
  // Checks the inputs' shapes and, `with_buffers`, their buffers and values.
  Forecast(const Package& package, const flashmem_run_options& options, bool with_buffers)
      : entry_(entry_of(package, options)),
        options_(options),
        lock_(package.forecast_mutex),
        ranges_(package.forecast.data()) {
    if (with_buffers)
      check_count("input", entry_.inputs.size(), options.inputs, options.input_count);
    for (size_t i = 0; i < entry_.variables.size(); ++i) {
      const Variable& variable = entry_.variables[i];
      if (variable.origin == Origin::kValue && with_buffers) check_input(variable.input);
      if (variable.origin == Origin::kStep ||
          (variable.origin == Origin::kValue && !with_buffers)) {
        ranges_[i] = {variable.low, variable.high};
      } else {
        ranges_[i].low = ranges_[i].high = first_value(entry_, variable, options);
      }
    }
    evaluate(entry_, ranges_);
    for (size_t i = 0; i < entry_.inputs.size(); ++i) {
      check_shape(package.min_tensors(options.entry)[i].shape, i);
      if (with_buffers) check_input(i);
    }
    for (size_t i = 0; i < entry_.step_count(); ++i) {
      const Step step = entry_.step(i);
      if (step.kind != StepKind::kLookUp && step.kind != StepKind::kRequire) break;
      ++leading_steps_;
      if (step.kind == StepKind::kRequire && term(step.term).low == 0 &&
          term(step.term).high == 0) {
        fail(FLASHMEM_INVALID_ARGUMENT, "%s", entry_.messages[step.subject].c_str());
      }
    }
  }

  const Entry& entry() const { return entry_; }
  size_t leading_steps() const { return leading_steps_; }

  Range size(const Tensor& tensor, size_t axis) const {
    const auto bound = static_cast<int64_t>(tensor.shape[axis]);
    if (!tensor.varies()) return {bound, bound};
    const auto [low, high] = term(tensor.sizes[axis]);
    return {std::clamp<int64_t>(low, 0, bound), std::clamp<int64_t>(high, 0, bound)};
  }

  // The most, for each axis.
  void report(size_t output) const {
    uint64_t* shape = options_.output_shapes ? options_.output_shapes[output] : nullptr;
    const Tensor& tensor = entry_.outputs[output];
    for (size_t axis = 0; shape && axis < tensor.shape.size(); ++axis) {
      shape[axis] = static_cast<uint64_t>(size(tensor, axis).high);
    }
  }

 private:
  Range term(uint32_t number) const { return ranges_[entry_.variables.size() + number]; }

  void check_input(size_t input) const {
    const Tensor& tensor = entry_.inputs[input];
    check_buffer("input", tensor, options_.inputs[input],
                 tensor.varies() ? input_bytes(entry_, options_, input) : tensor.size_bytes);
  }

  void check_shape(const uint64_t* least, size_t input) const {
    const Tensor& tensor = entry_.inputs[input];
    const uint64_t* shape = input_shape(entry_, options_, input);
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      if (shape[axis] < least[axis] || shape[axis] > tensor.shape[axis]) {
        fail_axis(tensor, axis, shape[axis],
                  {static_cast<int64_t>(least[axis]), static_cast<int64_t>(tensor.shape[axis])});
      }
      if (tensor.varies()) check_agreement(tensor, axis, static_cast<int64_t>(shape[axis]));
    }
    require_in_arena("input", tensor, dense_bytes(tensor, shape));
  }

  void check_agreement(const Tensor& tensor, size_t axis, int64_t size) const {
    const Range wanted = term(tensor.sizes[axis]);
    if (wanted.low <= size && size <= wanted.high) return;
    const Term& source = entry_.terms[tensor.sizes[axis]];
    if (source.operation == Operation::kVariable) {
      const Variable& variable = entry_.variables[source.a];
      if (variable.origin == Origin::kShape) {
        fail(FLASHMEM_INVALID_ARGUMENT,
             "input '%s' has size %" PRId64 " on axis %zu and input '%s' has %" PRId64
             " on axis %u, and both are '%s'; give them the same size",
             tensor.name.c_str(), size, axis, entry_.inputs[variable.input].name.c_str(),
             wanted.low, variable.axis, variable.name.c_str());
      }
    }
    fail(FLASHMEM_INVALID_ARGUMENT,
         "input '%s' has size %" PRId64 " on axis %zu and the other sizes call for %" PRId64
         "; give inputs whose sizes agree",
         tensor.name.c_str(), size, axis, std::clamp(size, wanted.low, wanted.high));
  }

  const Entry& entry_;
  const flashmem_run_options& options_;
  const std::lock_guard<std::mutex> lock_;
  Range* ranges_;
  size_t leading_steps_ = 0;
};

// An output whose size only the run can find is checked when the run ends.
void check_outputs(const Forecast& forecast, const flashmem_run_options& options) {
  const std::vector<Tensor>& outputs = forecast.entry().outputs;
  check_count("output", outputs.size(), options.outputs, options.output_count);
  for (size_t i = 0; i < outputs.size(); ++i) forecast.report(i);
  for (size_t i = 0; i < outputs.size(); ++i) {
    uint64_t size_bytes = outputs[i].element_bytes;
    bool is_known = true;
    for (size_t axis = 0; axis < outputs[i].shape.size(); ++axis) {
      const Range size = forecast.size(outputs[i], axis);
      is_known &= size.low == size.high;
      size_bytes = saturated_product(size_bytes, static_cast<uint64_t>(size.low));
    }
    if (!is_known) continue;
    require_in_arena("output", outputs[i], size_bytes);
    require_room(outputs[i], options.outputs[i], size_bytes);
  }
}

}  // namespace

void check_arguments(const Package& package, const flashmem_run_options& options) {
  const Program& program = package.program;
  if (options.spans && !options.span_count) {
    fail(FLASHMEM_INVALID_ARGUMENT, "the run has spans and no span_count; give both");
  }
  const Forecast forecast(package, options, true);
  const Entry& entry = forecast.entry();
  check_outputs(forecast, options);
  for (size_t number = 0; number < forecast.leading_steps(); ++number) {
    const Step step = entry.step(number);
    if (step.kind != StepKind::kLookUp) continue;
    const Lookup& lookup = entry.lookups[step.subject];
    const uint64_t rows = count_rows(program, entry, lookup, options);
    for (uint64_t i = 0; i < rows; ++i) {
      row_number(program.tables[lookup.table], entry.inputs[lookup.input],
                 options.inputs[lookup.input], i);
    }
  }
  for (const auto [kind, input] : entry.arguments) {
    if (kind != ArgumentKind::kInputScalar) continue;
    const int64_t value = read_integer(entry.inputs[input], options.inputs[input], 0);
    if (value < INT32_MIN || value > INT32_MAX) {
      fail(FLASHMEM_INVALID_ARGUMENT, "input '%s' is %" PRId64 "; give a value that fits 32 bits",
           entry.inputs[input].name.c_str(), value);
    }
  }
}

void predict_output_shapes(const Package& package, const flashmem_run_options& options) {
  const Forecast forecast(package, options, options.inputs != nullptr);
  for (size_t i = 0; i < forecast.entry().outputs.size(); ++i) forecast.report(i);
}

bool takes_shapes(const Package& package, size_t entry, const flashmem_tensor_info* inputs,
                  size_t count) {
  const std::vector<Tensor>& ours = package.program.entries[entry].inputs;
  if (count != ours.size()) return false;
  for (size_t i = 0; i < count; ++i) {
    if (inputs[i].rank != ours[i].shape.size()) return false;
    const uint64_t* least = package.min_tensors(entry)[i].shape;
    for (size_t axis = 0; axis < inputs[i].rank; ++axis) {
      const uint64_t size = inputs[i].shape[axis];
      if (size < least[axis] || size > ours[i].shape[axis]) return false;
    }
  }
  return true;
}

uint64_t input_bytes(const Entry& entry, const flashmem_run_options& options, size_t input) {
  return dense_bytes(entry.inputs[input], input_shape(entry, options, input));
}

int64_t read_integer(const Tensor& tensor, const flashmem_buffer& buffer, uint64_t index) {
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const uint8_t*>(buffer.data) + index * tensor.element_bytes,
              tensor.element_bytes);
  if (tensor.dtype[0] == 'b') return bits != 0 ? 1 : 0;
  if (tensor.dtype[0] == 'u') return static_cast<int64_t>(std::min<uint64_t>(bits, INT64_MAX));
  const uint64_t unused_bits = 64 - 8 * tensor.element_bytes;
  return static_cast<int64_t>(bits << unused_bits) >> unused_bits;
}

uint64_t count_rows(const Program& program, const Entry& entry, const Lookup& lookup,
                    const flashmem_run_options& options) {
  const Tensor& indices = entry.inputs[lookup.input];
  const uint64_t rows = input_bytes(entry, options, lookup.input) / indices.element_bytes;
  const uint64_t most =
      (entry.arena_bytes - lookup.arena_offset) / program.tables[lookup.table].row_bytes;
  if (rows > most) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "input '%s' has %" PRIu64 " indices and the package has room for %" PRIu64
         " rows; give fewer, or compile again for these sizes",
         indices.name.c_str(), rows, most);
  }
  return rows;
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

void require_room(const Tensor& output, const flashmem_buffer& buffer, uint64_t size_bytes) {
  if (buffer.data) check_buffer("output", output, buffer, size_bytes);
}

void Values::start(const flashmem_run_options& options) const {
  for (size_t i = 0; i < entry_.variables.size(); ++i) {
    storage_[i] = first_value(entry_, entry_.variables[i], options);
  }
  evaluate(entry_, storage_);
}

void Values::assign(uint32_t variable, int64_t value) const {
  storage_[variable] = in_range(entry_, entry_.variables[variable], value);
  evaluate(entry_, storage_);
}

void Values::assign(uint32_t first_variable, const int32_t* values, uint32_t count) const {
  for (uint32_t i = first_variable; i < first_variable + count; ++i) {
    storage_[i] = in_range(entry_, entry_.variables[i], *values++);
  }
  evaluate(entry_, storage_);
}

uint64_t Values::clamped_bytes(const Tensor& output) const {
  uint64_t size_bytes = output.varies() ? output.element_bytes : output.size_bytes;
  for (size_t axis = 0; axis < output.sizes.size(); ++axis) {
    const uint64_t size = std::max<int64_t>(term(output.sizes[axis]), 0);
    size_bytes = saturated_product(size_bytes, std::min(size, output.shape[axis]));
  }
  return std::min(size_bytes, output.size_bytes);
}

uint64_t Values::output_bytes(const Tensor& output, uint64_t* shape) const {
  uint64_t size_bytes = output.element_bytes;
  for (size_t axis = 0; axis < output.shape.size(); ++axis) {
    const uint64_t bound = output.shape[axis];
    const auto size = output.varies() ? static_cast<uint64_t>(term(output.sizes[axis])) : bound;
    if (size > bound) {
      fail(FLASHMEM_INVALID_ARGUMENT,
           "with these inputs, output '%s' has size %" PRId64
           " on axis %zu and the package allows 0 to %" PRIu64
           "; give other inputs, or compile again with a larger bound",
           output.name.c_str(), static_cast<int64_t>(size), axis, bound);
    }
    if (shape) shape[axis] = size;
    size_bytes = saturated_product(size_bytes, size);
  }
  require_in_arena("output", output, size_bytes);
  return size_bytes;
}

}  // namespace flashmem
