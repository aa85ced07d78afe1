// Room for the live shapes of one run's inputs and outputs.
#pragma once

#include <vector>

#include "flashmem.h"
#include "json.h"

namespace flashmem {

class Shapes {
 public:
  explicit Shapes(const flashmem_entry_info& entry) : input_count_(entry.input_count) {
    size_t axes = 0;
    for (size_t i = 0; i < entry.input_count; ++i) axes += entry.inputs[i].rank;
    for (size_t i = 0; i < entry.output_count; ++i) axes += entry.outputs[i].rank;
    sizes_.resize(axes);
    starts_.push_back(sizes_.data());
    const auto add = [&](size_t rank) { starts_.push_back(starts_.back() + rank); };
    for (size_t i = 0; i < entry.input_count; ++i) add(entry.inputs[i].rank);
    for (size_t i = 0; i < entry.output_count; ++i) add(entry.outputs[i].rank);
  }
  Shapes(const Shapes&) = delete;
  Shapes& operator=(const Shapes&) = delete;

  // Tensors count through the inputs and then the outputs, whose sizes lie one after another.
  uint64_t* sizes(size_t tensor = 0) const { return starts_[tensor]; }
  size_t rank(size_t tensor) const { return starts_[tensor + 1] - starts_[tensor]; }
  size_t input_axes() const { return starts_[input_count_] - starts_[0]; }

  void attach(flashmem_run_options& options) const {
    options.input_shapes = starts_.data();
    options.output_shapes = starts_.data() + input_count_;
  }

  json::Value to_json(size_t tensor) const {
    return json::array(rank(tensor), [&](size_t axis) { return sizes(tensor)[axis]; });
  }
  json::Value outputs_json() const {
    return json::array(starts_.size() - 1 - input_count_,
                       [&](size_t output) { return to_json(input_count_ + output); });
  }

 private:
  size_t input_count_;
  std::vector<uint64_t> sizes_;
  std::vector<uint64_t*> starts_;  // Of each tensor, and then the end.
};

}  // namespace flashmem
