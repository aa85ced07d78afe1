// flashmem.h over the engine. No exception leaves this file.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <system_error>

#include "engine/engine.h"
#include "engine/internal.h"

using flashmem::fail;

struct flashmem_engine {
  std::shared_ptr<flashmem::Engine> engine;
};

struct flashmem_package {
  std::shared_ptr<const flashmem::Package> package;
};

struct flashmem_model {
  std::shared_ptr<flashmem::Engine> engine;
  std::shared_ptr<flashmem::Model> model;
  flashmem_package package;
};

struct flashmem_state {
  std::shared_ptr<flashmem::Engine> engine;
  std::shared_ptr<flashmem::Model> model;
  flashmem::State* state;  // The model's.
};

struct flashmem_request {
  std::shared_ptr<flashmem::Engine> engine;
  flashmem::Run run;
};

namespace {

thread_local std::array<char, 2048> last_error;

flashmem_status report(flashmem_status status, const char* message, const char* remedy = "") {
  std::snprintf(last_error.data(), last_error.size(), "%s%s", message, remedy);
  return status;
}

template <typename Body>
flashmem_status guarded(Body body) noexcept {
  try {
    body();
    return FLASHMEM_OK;
  } catch (const flashmem::Error& error) {
    return report(error.status(), error.what());
  } catch (const std::system_error& error) {
    return report(FLASHMEM_OUT_OF_MEMORY,
                  "cannot start a thread; free some memory: ", error.what());
  } catch (const std::exception&) {
    return report(FLASHMEM_OUT_OF_MEMORY,
                  "the host is out of memory; free some, or lower the budget");
  }
}

// The process that first used the driver. A fork copies this, and the state of the driver and of
// every engine, but none of their threads. So a child may neither use nor destroy any of them.
std::atomic<pid_t> driver_process{0};

bool owns_driver() noexcept {
  const pid_t self = getpid();
  pid_t owner = driver_process.load();
  return (owner == 0 && driver_process.compare_exchange_strong(owner, self)) || owner == self;
}

template <typename Body>
flashmem_status with_driver(Body body) noexcept {
  if (owns_driver()) return guarded(body);
  return report(
      FLASHMEM_NO_DEVICE,
      "this process was forked from one that had used a GPU driver, which does not survive a "
      "fork; fork before the first use, or start a fresh process (in Python, "
      "multiprocessing's \"spawn\" method) and load the model there");
}

template <typename T>
T& given(T* pointer) {
  if (!pointer) fail(FLASHMEM_INVALID_ARGUMENT, "a required pointer is NULL; see flashmem.h");
  return *pointer;
}

template <typename T>
size_t shared_size(const T* theirs) {
  if (given(theirs).struct_size < sizeof(size_t)) {
    fail(FLASHMEM_INVALID_ARGUMENT, "a struct_size is not set; set it to the struct's sizeof");
  }
  return std::min(theirs->struct_size, sizeof(T));
}

// The caller's struct may be older, and shorter, or newer and longer.
template <typename T>
T import_struct(const T* theirs) {
  T ours{};
  std::memcpy(&ours, theirs, shared_size(theirs));
  return ours;
}

template <typename T>
void export_struct(T ours, T* theirs) {
  ours.struct_size = shared_size(theirs);
  std::memcpy(theirs, &ours, ours.struct_size);
}

flashmem::State* state_of(const flashmem_model& model, const flashmem_run_options& run) {
  if (run.state && run.state->model != model.model) {
    fail(FLASHMEM_INVALID_ARGUMENT, "the run's state is another model's; make one from %s",
         model.model->package.name.c_str());
  }
  return run.state ? run.state->state : nullptr;
}

void require_data(const void* data, uint64_t size_bytes) {
  if (size_bytes != 0) given(static_cast<const char*>(data));
}

// Every chunk is a read and an upload, and every visit may stall.
uint64_t max_spans(const flashmem::Program& program, const flashmem::Entry& entry) {
  uint64_t spans = entry.launches.size();
  for (const flashmem::Visit& visit : entry.visits) {
    spans += 1 + 4 * program.pages[visit.page].checksums.size();  // Twice, for the next run's.
  }
  for (const flashmem::Step& step : entry.steps) {
    if (step.kind != flashmem::StepKind::kChoose) continue;
    const auto [page, members] = program.sets[step.subject];
    const uint64_t capacity_bytes = program.slot_classes[program.pages[page].slot_class].size_bytes;
    spans += members * (2 + step.count + 2 * (capacity_bytes / program.chunk_bytes + 1));
  }
  for (const flashmem::Lookup& lookup : entry.lookups) {
    spans += entry.inputs[lookup.input].size_bytes / entry.inputs[lookup.input].element_bytes;
  }
  return spans;
}

}  // namespace

const char* flashmem_last_error(void) { return last_error.data(); }

flashmem_status flashmem_device_count(size_t* count) {
  return flashmem_api_device_count(FLASHMEM_API_OPENCL, count);
}

flashmem_status flashmem_device_get(size_t index, flashmem_device_info* info) {
  return flashmem_api_device_get(FLASHMEM_API_OPENCL, index, info);
}

flashmem_status flashmem_api_device_count(flashmem_api api, size_t* count) {
  return with_driver([&] { given(count) = flashmem::list_devices(api).size(); });
}

flashmem_status flashmem_api_device_get(flashmem_api api, size_t index,
                                        flashmem_device_info* info) {
  return with_driver([&] {
    const auto devices = flashmem::list_devices(api);
    if (index >= devices.size()) {
      fail(FLASHMEM_NO_DEVICE, "there is no %s device %zu; choose from 0 to %zu",
           flashmem::api_name(api), index, devices.size() - 1);
    }
    export_struct(devices[index].info, info);
  });
}

flashmem_status flashmem_package_open(const flashmem_source* source, flashmem_package** package) {
  return guarded([&] {
    given(package) = nullptr;
    const auto file = flashmem::Source::open(import_struct(source));
    const flashmem::Header header = flashmem::read_header(*file);
    *package = new flashmem_package{std::make_shared<flashmem::Package>(
        flashmem::read_program_bytes(*file, header), header, file->name())};
  });
}

void flashmem_package_release(flashmem_package* package) { delete package; }

flashmem_status flashmem_package_get_info(const flashmem_package* package,
                                          flashmem_package_info* info) {
  return guarded([&] {
    const flashmem::Package& ours = *given(package).package;
    const flashmem::Program& program = ours.program;
    uint64_t page_bytes = 0;
    for (const flashmem::Page& page : program.pages) page_bytes += page.size_bytes;
    export_struct({0, program.target.c_str(), program.weight_bytes, ours.min_budget_bytes,
                   ours.stated_arena_bytes, program.state_bytes, page_bytes,
                   ours.resident_budget_bytes, program.entries.size(), program.kernels.size(),
                   program.pages.size(), program.identity, program.reserved_bytes,
                   program.attachments.size(), program.chosen_pages(), program.apis()},
                  info);
  });
}

flashmem_status flashmem_package_get_entry(const flashmem_package* package, size_t index,
                                           flashmem_entry_info* info) {
  return guarded([&] {
    const flashmem::Package& ours = *given(package).package;
    if (index >= ours.program.entries.size()) {
      fail(FLASHMEM_INVALID_ARGUMENT, "%s has no entry %zu; choose from 0 to %zu",
           ours.name.c_str(), index, ours.program.entries.size() - 1);
    }
    const flashmem::Entry& entry = ours.program.entries[index];
    const flashmem_tensor_info* tensors = ours.tensors(index);
    const flashmem_tensor_info* least = ours.min_tensors(index);
    export_struct(
        {0, entry.name.c_str(), tensors, entry.inputs.size(), tensors + entry.inputs.size(),
         entry.outputs.size(), entry.launches.size(), max_spans(ours.program, entry), least,
         least + entry.inputs.size(), entry.alias()},
        info);
  });
}

flashmem_status flashmem_package_get_attachment(const flashmem_package* package, size_t index,
                                                flashmem_attachment_info* info) {
  return guarded([&] {
    const flashmem::Attachment& attachment = given(package).package->attachment(index);
    export_struct({0, attachment.name.c_str(), attachment.size_bytes}, info);
  });
}

flashmem_status flashmem_package_find_entry(const flashmem_package* package, const char* name,
                                            const flashmem_tensor_info* inputs, size_t input_count,
                                            size_t* index) {
  return guarded([&] {
    const flashmem::Package& ours = *given(package).package;
    const auto& entries = ours.program.entries;
    const auto found = std::find_if(entries.begin(), entries.end(), [&](const auto& entry) {
      return (!name || entry.name == name || (*name && std::string_view(entry.alias()) == name)) &&
             (!inputs || takes_shapes(ours, &entry - entries.data(), inputs, input_count));
    });
    if (found == entries.end()) {
      fail(FLASHMEM_INVALID_ARGUMENT, "%s has no entry%s%s%s; `flashmem inspect` lists its entries",
           ours.name.c_str(), name ? " named " : "", name ? name : "",
           inputs ? " for these shapes" : "");
    }
    given(index) = static_cast<size_t>(found - entries.begin());
  });
}

flashmem_status flashmem_package_get_output_shapes(const flashmem_package* package,
                                                   const flashmem_run_options* run) {
  return guarded([&] { predict_output_shapes(*given(package).package, import_struct(run)); });
}

flashmem_status flashmem_engine_create(const flashmem_engine_options* options,
                                       flashmem_engine** engine) {
  return with_driver([&] {
    given(engine) = nullptr;
    flashmem_engine_options ours = options ? import_struct(options) : flashmem_engine_options{};
    // A program from before this option learns from this call whether there is OpenCL.
    if (options && options->struct_size <= offsetof(flashmem_engine_options, api)) {
      ours.api = FLASHMEM_API_OPENCL;
    }
    *engine = new flashmem_engine{std::make_shared<flashmem::Engine>(ours)};
  });
}

void flashmem_engine_close(flashmem_engine* engine) {
  if (engine && owns_driver()) engine->engine->close();
}

void flashmem_engine_release(flashmem_engine* engine) {
  if (engine && owns_driver()) delete engine;
}

flashmem_status flashmem_engine_get_device(flashmem_engine* engine, flashmem_device_info* info) {
  return with_driver([&] { export_struct(given(engine).engine->device_info(), info); });
}

flashmem_status flashmem_engine_get_stats(flashmem_engine* engine, flashmem_engine_stats* stats) {
  return with_driver([&] { export_struct(given(engine).engine->stats(), stats); });
}

flashmem_status flashmem_engine_set_budget(flashmem_engine* engine, uint64_t budget_bytes) {
  return with_driver([&] { given(engine).engine->set_budget(budget_bytes); });
}

flashmem_status flashmem_engine_trim(flashmem_engine* engine) {
  return with_driver([&] { given(engine).engine->trim(); });
}

flashmem_status flashmem_engine_set_pipeline(flashmem_engine* engine, flashmem_model* const* models,
                                             size_t count) {
  return with_driver([&] {
    std::vector<flashmem::Model*> members;
    for (size_t i = 0; i < count; ++i) {
      if (!models || given(models[i]).engine != given(engine).engine) {
        fail(FLASHMEM_INVALID_ARGUMENT,
             "model %zu of the pipeline is not this engine's; load them all in one engine", i);
      }
      members.push_back(models[i]->model.get());
    }
    given(engine).engine->set_pipeline(std::move(members));
  });
}

flashmem_status flashmem_model_load(flashmem_engine* engine, const flashmem_source* source,
                                    flashmem_model** model) {
  return with_driver([&] {
    given(model) = nullptr;
    auto handle = std::make_unique<flashmem_model>();
    handle->engine = given(engine).engine;
    handle->model = handle->engine->load(import_struct(source));
    handle->package.package = {handle->model, &handle->model->package};
    *model = handle.release();
  });
}

void flashmem_model_close(flashmem_model* model) {
  if (model && owns_driver()) model->engine->close(*model->model);
}

void flashmem_model_release(flashmem_model* model) {
  flashmem_model_close(model);
  if (model && owns_driver()) delete model;
}

const flashmem_package* flashmem_model_package(const flashmem_model* model) {
  return model ? &model->package : nullptr;
}

flashmem_status flashmem_model_get_stats(flashmem_model* model, flashmem_model_stats* stats) {
  return with_driver([&] { export_struct(given(model).engine->stats(*model->model), stats); });
}

flashmem_status flashmem_model_prefetch(flashmem_model* model) {
  return with_driver([&] { given(model).engine->prefetch(*model->model); });
}

flashmem_status flashmem_model_get_heat(flashmem_model* model, uint64_t first, uint64_t count,
                                        float* heat) {
  return with_driver([&] {
    require_data(heat, count);
    given(model).engine->copy_heat(*model->model, first, count, heat, nullptr);
  });
}

flashmem_status flashmem_model_set_heat(flashmem_model* model, uint64_t first, uint64_t count,
                                        const float* heat) {
  return with_driver([&] {
    require_data(heat, count);
    given(model).engine->copy_heat(*model->model, first, count, nullptr, heat);
  });
}

flashmem_status flashmem_model_reset_state(flashmem_model* model) {
  return with_driver([&] { given(model).engine->reset_state(*model->model); });
}

flashmem_status flashmem_model_read_attachment(flashmem_model* model, size_t index, void* to,
                                               uint64_t size_bytes) {
  return with_driver(
      [&] { given(model).engine->read_attachment(*model->model, index, to, size_bytes); });
}

flashmem_status flashmem_model_charge(flashmem_model* model, uint64_t size_bytes) {
  return with_driver([&] { given(model).engine->charge(*model->model, size_bytes); });
}

void flashmem_model_refund(flashmem_model* model, uint64_t size_bytes) {
  if (model && owns_driver()) model->engine->refund(*model->model, size_bytes);
}

flashmem_status flashmem_state_create(flashmem_model* model, flashmem_state** state) {
  return with_driver([&] {
    given(state) = nullptr;
    auto handle = std::make_unique<flashmem_state>();
    handle->engine = given(model).engine;
    handle->model = model->model;
    handle->state = &model->engine->create_state(*model->model);
    *state = handle.release();
  });
}

void flashmem_state_release(flashmem_state* state) {
  if (!state || !owns_driver()) return;
  state->engine->release(*state->model, *state->state);
  delete state;
}

flashmem_status flashmem_state_read(flashmem_state* state, size_t buffer, uint64_t offset, void* to,
                                    uint64_t size_bytes) {
  return with_driver([&] {
    require_data(to, size_bytes);
    given(state).engine->copy_state(*state->model, *state->state, buffer, offset, size_bytes, to,
                                    nullptr);
  });
}

flashmem_status flashmem_state_write(flashmem_state* state, size_t buffer, uint64_t offset,
                                     const void* from, uint64_t size_bytes) {
  return with_driver([&] {
    require_data(from, size_bytes);
    given(state).engine->copy_state(*state->model, *state->state, buffer, offset, size_bytes,
                                    nullptr, from);
  });
}

flashmem_status flashmem_run(flashmem_model* model, const flashmem_run_options* run) {
  return with_driver([&] {
    const flashmem_run_options options = import_struct(run);
    given(model).engine->run(*model->model, options, state_of(*model, options));
  });
}

flashmem_status flashmem::run_traced(flashmem_model* model, const flashmem_run_options& options,
                                     std::vector<flashmem_span>& spans) {
  return with_driver(
      [&] { given(model).engine->run(*model->model, options, state_of(*model, options), &spans); });
}

flashmem_status flashmem_submit(flashmem_model* model, const flashmem_run_options* run,
                                flashmem_request** request) {
  return with_driver([&] {
    std::unique_ptr<flashmem_request> fresh;
    flashmem_request* handle = given(request);
    if (!handle) {
      fresh = std::make_unique<flashmem_request>();
      fresh->engine = given(model).engine;
      handle = fresh.get();
    } else if (handle->engine != given(model).engine || handle->engine->is_queued(handle->run)) {
      fail(FLASHMEM_INVALID_ARGUMENT,
           "the request is another engine's or has not ended; wait for it, or pass NULL");
    }
    const flashmem_run_options options = import_struct(run);
    handle->engine->submit(*model->model, options, state_of(*model, options), handle->run);
    if (fresh) *request = fresh.release();
  });
}

flashmem_status flashmem_request_wait(flashmem_request* request) {
  return with_driver([&] { given(request).engine->wait(request->run); });
}

void flashmem_request_cancel(flashmem_request* request) {
  if (request && owns_driver()) request->engine->cancel(request->run, false);
}

void flashmem_request_release(flashmem_request* request) {
  if (!request || !owns_driver()) return;
  request->engine->cancel(request->run, true);
  delete request;
}
