// The C API's handles with owners, and its failures as exceptions.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "flashmem_text.h"

namespace doctor {

struct Failure : std::runtime_error {
  explicit Failure(const std::string& message, flashmem_status code = FLASHMEM_INVALID_ARGUMENT)
      : std::runtime_error(message), status(code) {}
  flashmem_status status;
};

inline void check(flashmem_status status) {
  if (status != FLASHMEM_OK) throw Failure(flashmem_last_error(), status);
}

inline void check_text(flashmem_status status) {
  if (status != FLASHMEM_OK) throw Failure(flashmem_text_last_error(), status);
}

// One of the API's structs, with its defaults.
template <typename T>
T sized() {
  T made{};
  made.struct_size = sizeof made;
  return made;
}

// It points into both lists.
inline flashmem_run_options run_with(std::vector<flashmem_buffer>& inputs,
                                     std::vector<flashmem_buffer>& outputs) {
  auto run = sized<flashmem_run_options>();
  run.inputs = inputs.data();
  run.input_count = inputs.size();
  run.outputs = outputs.data();
  run.output_count = outputs.size();
  return run;
}

// What a function leaves in its last argument.
template <typename T, typename Get, typename... Arguments>
T got(Get get, Arguments... arguments) {
  T found = sized<T>();
  check(get(arguments..., &found));
  return found;
}

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

template <typename T, typename Make, typename... Arguments>
Owned<T> owned(void (*release)(T*), Make make, Arguments... arguments) {
  T* made = nullptr;
  check(make(arguments..., &made));
  return {made, release};
}

inline Owned<flashmem_engine> open_engine(const flashmem_engine_options& options) {
  return owned(flashmem_engine_release, flashmem_engine_create, &options);
}

inline Owned<flashmem_model> load(flashmem_engine* engine, const flashmem_source& source) {
  return owned(flashmem_model_release, flashmem_model_load, engine, &source);
}

inline flashmem_model_stats stats_of(flashmem_model* model) {
  return got<flashmem_model_stats>(flashmem_model_get_stats, model);
}

}  // namespace doctor
