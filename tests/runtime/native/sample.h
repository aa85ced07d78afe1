// A package with its inputs and answer, as Sample.save_arrays writes them, for the C++ harnesses.
#pragma once

#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "flashmem.h"

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s (last error: %s)\n", what, flashmem_last_error());
  std::_Exit(1);
}

inline std::vector<char> read_file(const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "rb");
  require(file && std::fseek(file, 0, SEEK_END) == 0, "open a sample's file");
  std::vector<char> bytes(std::ftell(file));
  std::rewind(file);
  require(std::fread(bytes.data(), 1, bytes.size(), file) == bytes.size(), "read a sample's file");
  std::fclose(file);
  return bytes;
}

// Belongs to one run at a time. Its runs take its cases in turn.
class Sample {
 public:
  explicit Sample(const char* path) : path_(path) {
    for (std::string number; access((path + (".x" + number)).c_str(), R_OK) == 0;
         number = std::to_string(cases_.size())) {
      cases_.push_back({read_file(path + (".x" + number)), read_file(path + (".ids" + number)),
                        read_file(path + (".y" + number))});
      y_.reserve(cases_.back().y.size());
    }
    require(!cases_.empty(), "a sample has inputs");
    y_.resize(y_.capacity());
  }

  size_t cases() const { return cases_.size(); }

  flashmem_status load(flashmem_engine* engine, flashmem_model** model,
                       uint32_t read_mode = FLASHMEM_READ_AUTO) const {
    const flashmem_source source{sizeof source, path_, nullptr, 0, 0, -1, read_mode};
    return flashmem_model_load(engine, &source, model);
  }

  // Clears the output, and describes a run that fills it.
  flashmem_run_options prepare(int64_t priority = 0) {
    Case& next = cases_[current_ = (current_ + 1) % cases_.size()];
    y_.assign(next.y.size(), 0);
    buffers_ = {{{next.x.data(), next.x.size()},
                 {next.ids.data(), next.ids.size()},
                 {y_.data(), y_.size()}}};
    ids_shape_ = {1, next.ids.size() / sizeof(int64_t)};
    y_shape_ = {};
    shapes_ = {nullptr, ids_shape_.data(), y_shape_.data()};
    flashmem_run_options run{};
    run.struct_size = sizeof run;
    run.inputs = buffers_.data();
    run.input_count = 2;
    run.outputs = &buffers_[2];
    run.output_count = 1;
    run.priority = priority;
    run.input_shapes = shapes_.data();
    run.output_shapes = &shapes_[2];
    return run;
  }

  // Passes a run's status on, after making sure that success means the right answer.
  flashmem_status checked(flashmem_status status) const {
    if (status != FLASHMEM_OK) return status;
    require(y_ == cases_[current_].y, "a successful run has the right answer");
    require(y_shape_[0] * y_shape_[1] * sizeof(float) == y_.size(), "and reports its shape");
    return status;
  }

  flashmem_status run(flashmem_model* model, int64_t priority = 0,
                      flashmem_state* state = nullptr) {
    flashmem_run_options options = prepare(priority);
    options.state = state;
    return checked(flashmem_run(model, &options));
  }

  flashmem_status submit_and_wait(flashmem_model* model, flashmem_request** request) {
    const flashmem_run_options options = prepare();
    const flashmem_status status = flashmem_submit(model, &options, request);
    return status != FLASHMEM_OK ? status : checked(flashmem_request_wait(*request));
  }

 private:
  struct Case {
    std::vector<char> x, ids, y;
  };

  const char* path_;
  std::vector<Case> cases_;
  size_t current_ = 0;
  std::vector<char> y_;
  std::array<uint64_t, 2> ids_shape_{}, y_shape_{};
  std::array<uint64_t*, 3> shapes_{};
  std::array<flashmem_buffer, 3> buffers_{};
};

inline const char* spy_library() {
  const char* vulkan = std::getenv("FLASHMEM_VULKAN_LIBRARY");
  return vulkan ? vulkan : std::getenv("FLASHMEM_OPENCL_LIBRARY");
}

inline flashmem_status create_engine(uint64_t budget_bytes, flashmem_engine** engine) {
  flashmem_engine_options options{};
  options.struct_size = sizeof options;
  options.budget_bytes = budget_bytes;
  options.api = std::getenv("FLASHMEM_VULKAN_LIBRARY") ? FLASHMEM_API_VULKAN : FLASHMEM_API_OPENCL;
  return flashmem_engine_create(&options, engine);
}

inline flashmem_engine_stats engine_stats(flashmem_engine* engine) {
  flashmem_engine_stats stats{};
  stats.struct_size = sizeof stats;
  require(flashmem_engine_get_stats(engine, &stats) == FLASHMEM_OK, "read the statistics");
  return stats;
}
