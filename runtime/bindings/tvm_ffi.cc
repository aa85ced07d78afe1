// The C API as tvm-ffi modules. Arguments and results are only what a TVM RPC session carries:
// integers, strings, bytes, tensors and modules. Paths and JSON travel as bytes, since neither a
// path nor a package's names need be valid UTF-8.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "calls.h"
#include "engine/internal.h"
#include "json.h"
#include "shapes.h"

namespace flashmem {
namespace {

namespace ffi = tvm::ffi;

template <typename T, void (*Release)(T*)>
struct Releaser {
  void operator()(T* handle) const { Release(handle); }
};
template <typename T, void (*Release)(T*)>
using Owned = std::unique_ptr<T, Releaser<T, Release>>;

void check(flashmem_status status) {
  if (status != FLASHMEM_OK) refuse(flashmem_last_error());
}

// Calls a getter whose last parameter is a struct that can grow.
template <typename T, typename Getter, typename... Arguments>
T get(Getter getter, Arguments... arguments) {
  T result{};
  result.struct_size = sizeof result;
  check(getter(arguments..., &result));
  return result;
}

ffi::Bytes as_bytes(const json::Value& value) { return {value.text}; }

ffi::Bytes describe_package(const flashmem_package* package) {
  const auto info = get<flashmem_package_info>(flashmem_package_get_info, package);
  return as_bytes(json::describe(info, json::array(info.entries, [&](size_t i) {
                                   return json::describe(get<flashmem_entry_info>(
                                       flashmem_package_get_entry, package, i));
                                 })));
}

flashmem_source source_at(const std::string& path, int64_t offset, int64_t length, int64_t mode) {
  return {sizeof(flashmem_source),
          path.c_str(),
          nullptr,
          static_cast<uint64_t>(offset),
          static_cast<uint64_t>(length),
          -1,
          static_cast<uint32_t>(mode)};
}

// A run's arguments: entry, priority, shapes, input count, then the input and the output tensors.
// A tensor is only bytes here, and the caller keeps it alive until the run ends. The shapes are the
// inputs' sizes one after another, as uint64, or None for an entry whose sizes are all fixed.
class RunArguments {
 public:
  RunArguments(const flashmem_model* model, ffi::PackedArgs arguments) {
    for (int i = 4; i < arguments.size(); ++i) {
      buffers_.push_back(host_buffer(arguments[i].cast<DLTensor*>()));
    }
    options.struct_size = sizeof options;
    options.entry = arguments[0].cast<size_t>();
    options.priority = arguments[1].cast<int64_t>();
    options.input_count = std::min(arguments[3].cast<size_t>(), buffers_.size());
    options.inputs = buffers_.data();
    options.outputs = buffers_.data() + options.input_count;
    options.output_count = buffers_.size() - options.input_count;
    if (arguments[2] != nullptr) take_shapes(model, arguments[2].cast<ffi::Bytes>());
  }
  RunArguments(const RunArguments&) = delete;
  RunArguments& operator=(const RunArguments&) = delete;

  // As JSON, or None if no shapes were given.
  ffi::Any output_shapes() const { return shapes_ ? as_bytes(shapes_json()) : ffi::Any(); }
  json::Value shapes_json() const {
    return shapes_ ? shapes_->outputs_json() : json::Value{"null"};
  }

  flashmem_run_options options{};

 private:
  void take_shapes(const flashmem_model* model, const ffi::Bytes& given) {
    Shapes& shapes = shapes_.emplace(get<flashmem_entry_info>(
        flashmem_package_get_entry, flashmem_model_package(model), options.entry));
    if (given.size() != shapes.input_axes() * sizeof(uint64_t)) {
      refuse("the shapes do not have the ranks of the inputs");
    }
    std::copy_n(given.data(), given.size(), reinterpret_cast<char*>(shapes.sizes()));
    shapes.attach(options);
  }

  std::vector<flashmem_buffer> buffers_;
  std::optional<Shapes> shapes_;
};

// An engine, and its submitted runs by number.
class Session {
 public:
  explicit Session(const flashmem_engine_options& options) {
    flashmem_engine* created = nullptr;
    check(flashmem_engine_create(&options, &created));
    engine_.reset(created);
  }
  flashmem_engine* engine() const { return engine_.get(); }

  void submit(flashmem_model* model, int64_t number, ffi::PackedArgs arguments) {
    auto pending = std::make_shared<Pending>(*this, model, number, arguments);
    pending->run.options.user = pending.get();
    pending->run.options.finished = [](void* user) {
      const auto& ended = *static_cast<Pending*>(user);
      const std::lock_guard lock(ended.session.ended_mutex_);
      ended.session.ended_.push_back(ended.number);
      ended.session.any_ended_.notify_one();
    };
    const std::lock_guard lock(pending_mutex_);
    flashmem_request* request = nullptr;
    check(flashmem_submit(model, &pending->run.options, &request));
    pending->request.reset(request);
    pending_[number] = std::move(pending);
  }

  void cancel(int64_t number) {
    const std::lock_guard lock(pending_mutex_);
    const auto found = pending_.find(number);
    if (found != pending_.end()) flashmem_request_cancel(found->second->request.get());
  }

  // The number of a run that has ended, or -1 if none does in time.
  int64_t next_ended(int64_t timeout_ms) {
    std::unique_lock lock(ended_mutex_);
    if (!any_ended_.wait_for(lock, std::chrono::milliseconds(timeout_ms),
                             [&] { return !ended_.empty(); })) {
      return -1;
    }
    const int64_t number = ended_.front();
    ended_.pop_front();
    return number;
  }

  // Forgets an ended run, and throws its failure or returns its outputs' shapes.
  ffi::Any collect(int64_t number) {
    std::unique_lock lock(pending_mutex_);
    const auto node = pending_.extract(number);
    lock.unlock();
    if (!node) return {};
    check(flashmem_request_wait(node.mapped()->request.get()));
    return node.mapped()->run.output_shapes();
  }

 private:
  struct Pending {
    Pending(Session& owner, const flashmem_model* model, int64_t id, ffi::PackedArgs arguments)
        : session(owner), number(id), run(model, arguments) {}
    Session& session;
    int64_t number;
    RunArguments run;
    Owned<flashmem_request, flashmem_request_release> request;
  };

  Owned<flashmem_engine, flashmem_engine_release> engine_;
  std::mutex ended_mutex_;  // Guards ended_. Taken inside the engine's lock.
  std::condition_variable any_ended_;
  std::deque<int64_t> ended_;
  std::mutex pending_mutex_;  // Guards pending_. Taken outside the engine's lock.
  std::map<int64_t, std::shared_ptr<Pending>> pending_;
};

// Lets Ctrl-C through, when the host is Python.
void run_interruptibly(flashmem_model* model, flashmem_run_options options,
                       std::vector<flashmem_span>* spans = nullptr) {
  bool signalled = false;
  options.user = &signalled;
  options.interrupted = [](void* user) {
    return static_cast<int>(*static_cast<bool*>(user) = TVMFFIEnvCheckSignals() != 0);
  };
  const flashmem_status status =
      spans ? run_traced(model, options, *spans) : flashmem_run(model, &options);
  if (signalled) throw ffi::EnvErrorAlreadySet();
  check(status);
}

ffi::Bytes trace(flashmem_model* model, const RunArguments& run) {
  std::vector<flashmem_span> spans;
  run_interruptibly(model, run.options, &spans);
  const auto describe = [&](size_t i) { return json::describe(spans[i]); };
  return as_bytes(json::object(
      {{"spans", json::array(spans.size(), describe)}, {"shapes", run.shapes_json()}}));
}

class ModelModule final : public ffi::ModuleObj {
 public:
  ModelModule(std::shared_ptr<Session> session, flashmem_model* model)
      : session_(std::move(session)), model_(model, flashmem_model_release) {}
  const char* kind() const final { return "flashmem.Model"; }
  flashmem_model* handle() const { return model_.get(); }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    using ffi::Function;
    const auto model = model_;
    if (name == "run") {
      return Function::FromPacked([model](ffi::PackedArgs arguments, ffi::Any* result) {
        const RunArguments run(model.get(), arguments);
        run_interruptibly(model.get(), run.options);
        *result = run.output_shapes();
      });
    }
    if (name == "output_shapes") {  // A run's arguments, without the outputs.
      return Function::FromPacked([model](ffi::PackedArgs arguments, ffi::Any* result) {
        const RunArguments run(model.get(), arguments);
        check(
            flashmem_package_get_output_shapes(flashmem_model_package(model.get()), &run.options));
        *result = run.output_shapes();
      });
    }
    if (name == "trace") {
      return Function::FromPacked([model](ffi::PackedArgs arguments, ffi::Any* result) {
        *result = trace(model.get(), RunArguments(model.get(), arguments));
      });
    }
    if (name == "submit") {  // The run's number, then its arguments.
      return Function::FromPacked(
          [model, session = session_](ffi::PackedArgs arguments, ffi::Any*) {
            session->submit(model.get(), arguments[0].cast<int64_t>(), arguments.Slice(1));
          });
    }
    if (name == "info") {
      return Function::FromTyped(
          [model] { return describe_package(flashmem_model_package(model.get())); });
    }
    if (name == "stats") {
      return Function::FromTyped([model] {
        return as_bytes(
            json::describe(get<flashmem_model_stats>(flashmem_model_get_stats, model.get())));
      });
    }
    if (name == "open_text") return Function::FromTyped([model] { return open_text(model); });
    if (name == "prefetch") {
      return Function::FromTyped([model] { check(flashmem_model_prefetch(model.get())); });
    }
    if (name == "reset_state") {
      return Function::FromTyped([model] { check(flashmem_model_reset_state(model.get())); });
    }
    if (name == "close") return Function::FromTyped([model] { flashmem_model_close(model.get()); });
    return std::nullopt;
  }

 private:
  std::shared_ptr<Session> session_;
  std::shared_ptr<flashmem_model> model_;
};

void set_pipeline(flashmem_engine* engine, ffi::PackedArgs arguments) {
  std::vector<flashmem_model*> models;
  for (int i = 0; i < arguments.size(); ++i) {
    const auto module = arguments[i].cast<ffi::Module>();
    const bool ours = std::string_view(module->kind()) == "flashmem.Model";
    models.push_back(ours ? static_cast<const ModelModule*>(module.get())->handle() : nullptr);
  }
  check(flashmem_engine_set_pipeline(engine, models.data(), models.size()));
}

class EngineModule final : public ffi::ModuleObj {
 public:
  explicit EngineModule(const flashmem_engine_options& options)
      : session_(std::make_shared<Session>(options)) {}
  const char* kind() const final { return "flashmem.Engine"; }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    using ffi::Function;
    const auto session = session_;
    if (name == "load") {
      return Function::FromTyped(
          [session](const ffi::Bytes& path, int64_t offset, int64_t length, int64_t read_mode) {
            const std::string text = path;
            const flashmem_source source = source_at(text, offset, length, read_mode);
            flashmem_model* model = nullptr;
            check(flashmem_model_load(session->engine(), &source, &model));
            return ffi::Module(ffi::make_object<ModelModule>(session, model));
          });
    }
    if (name == "device") {
      return Function::FromTyped([session] {
        return as_bytes(json::describe(
            get<flashmem_device_info>(flashmem_engine_get_device, session->engine())));
      });
    }
    if (name == "stats") {
      return Function::FromTyped([session] {
        return as_bytes(json::describe(
            get<flashmem_engine_stats>(flashmem_engine_get_stats, session->engine())));
      });
    }
    if (name == "set_budget") {
      return Function::FromTyped([session](int64_t budget_bytes) {
        check(flashmem_engine_set_budget(session->engine(), static_cast<uint64_t>(budget_bytes)));
      });
    }
    if (name == "set_pipeline") {
      return Function::FromPacked([session](ffi::PackedArgs arguments, ffi::Any*) {
        set_pipeline(session->engine(), arguments);
      });
    }
    if (name == "cancel") return Function::FromTyped([session](int64_t n) { session->cancel(n); });
    if (name == "collect")
      return Function::FromTyped([session](int64_t n) { return session->collect(n); });
    if (name == "next_ended") {
      return Function::FromTyped([session](int64_t ms) { return session->next_ended(ms); });
    }
    if (name == "close") {
      return Function::FromTyped([session] { flashmem_engine_close(session->engine()); });
    }
    return std::nullopt;
  }

 private:
  std::shared_ptr<Session> session_;
};

ffi::Module create_engine(int64_t budget_bytes, int64_t device_type, int64_t device_index,
                          int64_t read_bytes_per_second, int64_t readers, int64_t queued_launches,
                          int64_t queued_flops, int64_t upload_route, int64_t api,
                          int64_t start_early, int64_t low_priority) {
  const flashmem_engine_options options{sizeof options,
                                        static_cast<uint64_t>(budget_bytes),
                                        static_cast<uint32_t>(device_type),
                                        static_cast<uint32_t>(device_index),
                                        static_cast<uint64_t>(read_bytes_per_second),
                                        static_cast<uint32_t>(readers),
                                        static_cast<uint32_t>(queued_launches),
                                        static_cast<uint64_t>(queued_flops),
                                        nullptr,
                                        static_cast<uint64_t>(upload_route),
                                        static_cast<uint64_t>(api),
                                        static_cast<uint64_t>(start_early),
                                        static_cast<uint64_t>(low_priority)};
  return ffi::Module(ffi::make_object<EngineModule>(options));
}

ffi::Bytes list_devices(int64_t number) {
  const auto api = static_cast<flashmem_api>(number);
  size_t count = 0;
  check(flashmem_api_device_count(api, &count));
  return as_bytes(json::array(count, [&](size_t i) {
    return json::describe(get<flashmem_device_info>(flashmem_api_device_get, api, i));
  }));
}

ffi::Bytes inspect(const ffi::Bytes& path, int64_t offset, int64_t length) {
  const std::string text = path;
  const flashmem_source source = source_at(text, offset, length, FLASHMEM_READ_AUTO);
  flashmem_package* package = nullptr;
  check(flashmem_package_open(&source, &package));
  const Owned<flashmem_package, flashmem_package_release> owned(package);
  return describe_package(package);
}

// Fills a tensor from the start of a larger one, where both are.
void copy_start(DLTensor* from, DLTensor* to) {
  const flashmem_buffer source = host_buffer(from);
  const flashmem_buffer target = host_buffer(to);
  std::copy_n(static_cast<const char*>(source.data), std::min(source.size_bytes, target.size_bytes),
              static_cast<char*>(target.data));
}

}  // namespace
}  // namespace flashmem

TVM_FFI_DLL_EXPORT_TYPED_FUNC(create_engine, flashmem::create_engine)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(list_devices, flashmem::list_devices)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(copy_start, flashmem::copy_start)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(inspect, flashmem::inspect)
