// The arithmetic of terms. It saturates, so no value of a variable is undefined behaviour.
#pragma once

#include "package/program.h"

namespace flashmem {

// The values that something may have, both ends included.
struct Range {
  int64_t low;
  int64_t high;
};

// `values` has the entry's variables, and then room for its terms.
void evaluate(const Entry& entry, int64_t* values);
// A term's range holds every value that it can take, and no other if its variables have one each.
void evaluate(const Entry& entry, Range* values);

// The size of a tensor that has this shape. UINT64_MAX if it is more.
uint64_t dense_bytes(const Tensor& tensor, const uint64_t* shape);

constexpr uint64_t saturated_product(uint64_t a, uint64_t b) {
  return b != 0 && a > UINT64_MAX / b ? UINT64_MAX : a * b;
}

}  // namespace flashmem
