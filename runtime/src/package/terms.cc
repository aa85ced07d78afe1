#include "package/terms.h"

#include <algorithm>

namespace flashmem {
namespace {

int64_t apply(Operation operation, int64_t a, int64_t b) {
  int64_t result = 0;
  switch (operation) {
    case Operation::kAdd:
      return !__builtin_add_overflow(a, b, &result) ? result : b < 0 ? INT64_MIN : INT64_MAX;
    case Operation::kSubtract:
      return !__builtin_sub_overflow(a, b, &result) ? result : b > 0 ? INT64_MIN : INT64_MAX;
    case Operation::kMultiply:
      return !__builtin_mul_overflow(a, b, &result) ? result : (a ^ b) < 0 ? INT64_MIN : INT64_MAX;
    case Operation::kDivide:
      if (b == 0) return 0;
      if (b == -1) return a == INT64_MIN ? INT64_MAX : -a;
      return a / b - (a % b != 0 && (a ^ b) < 0 ? 1 : 0);
    case Operation::kMin:
      return std::min(a, b);
    case Operation::kMax:
      return std::max(a, b);
    default:
      return a < b ? 1 : 0;
  }
}

// Every operation is monotone in each operand, a division on either side of 0. So its extremes are
// at the corners.
Range apply(Operation operation, Range a, Range b) {
  if (a.low == a.high && b.low == b.high) {
    const int64_t value = apply(operation, a.low, b.low);
    return {value, value};
  }
  Range result{INT64_MAX, INT64_MIN};
  const auto include = [&](int64_t right) {
    for (const int64_t left : {a.low, a.high}) {
      const int64_t value = apply(operation, left, right);
      result = {std::min(result.low, value), std::max(result.high, value)};
    }
  };
  include(b.low);
  include(b.high);
  if (operation == Operation::kDivide) {
    for (const int64_t near_zero : {-1, 0, 1}) include(std::clamp(near_zero, b.low, b.high));
  }
  return result;
}

template <typename Value, typename Constant>
void evaluate_all(const Entry& entry, Value* variables, Constant constant) {
  Value* const terms = variables + entry.variables.size();
  Value* next = terms;
  for (const Term& term : entry.terms) {
    if (term.operation == Operation::kConstant) {
      *next++ = constant(term.a);
    } else if (term.operation == Operation::kVariable) {
      *next++ = variables[term.a];
    } else {
      *next++ = apply(term.operation, terms[term.a], terms[term.b]);
    }
  }
}

}  // namespace

void evaluate(const Entry& entry, int64_t* values) {
  evaluate_all(entry, values, [](int64_t value) { return value; });
}

void evaluate(const Entry& entry, Range* values) {
  evaluate_all(entry, values, [](int64_t value) { return Range{value, value}; });
}

uint64_t dense_bytes(const Tensor& tensor, const uint64_t* shape) {
  uint64_t size_bytes = tensor.element_bytes;
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    size_bytes = saturated_product(size_bytes, shape[axis]);
  }
  return size_bytes;
}

}  // namespace flashmem
