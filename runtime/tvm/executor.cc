// The runtime as an external module of a Relax executable. flashmem_tvm/relax_build makes one.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "../bindings/json.h"
#include "../bindings/shapes.h"
#include "flashmem.h"
#include "linked_package.h"

namespace flashmem {
namespace {

namespace ffi = tvm::ffi;

constexpr int64_t kVersion = 1;

void check(flashmem_status status) {
  if (status != FLASHMEM_OK) refuse(flashmem_last_error());
}

std::string from_hex(const std::string& hex) {
  std::string bytes;
  for (size_t at = 0; at + 1 < hex.size(); at += 2) {
    bytes += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
  }
  return bytes;
}

// All that an executor saves in a library: a JSON object, which relax_build/external.py writes.
struct Description {
  explicit Description(const ffi::Bytes& saved) : text(saved) {
    const auto fields = ffi::json::Parse(std::string(saved)).cast<ffi::json::Object>();
    if (fields.at("version").cast<int64_t>() != kVersion) {
      refuse("this library is from another release of FlashMem; export it again with this one");
    }
    link = {fields.at("symbol").cast<std::string>(),
            from_hex(fields.at("header_hex").cast<std::string>()),
            from_hex(fields.at("side_file_hex").cast<std::string>()),
            fields.at("size_bytes").cast<uint64_t>()};
    entries = fields.at("entries").cast<size_t>();
    options.struct_size = sizeof options;
    options.budget_bytes = fields.at("budget_bytes").cast<uint64_t>();
    options.device_type = fields.at("device_type").cast<uint32_t>();
    options.device_index = fields.at("device_index").cast<uint32_t>();
  }

  ffi::Bytes text;
  PackageLink link;
  size_t entries = 0;
  flashmem_engine_options options{};
};

// A package, and from its first use an engine of its own. Building and exporting need no device.
class LazyModel {
 public:
  LazyModel(const Description& description, OpenPackage package)
      : package_(std::move(package)),
        size_bytes_(description.link.size_bytes),
        options_(description.options) {}

  flashmem_model* get() {
    const std::lock_guard lock(mutex_);
    if (model_) return model_.get();
    flashmem_engine* engine = nullptr;
    check(flashmem_engine_create(&options_, &engine));
    Engine owned(engine, flashmem_engine_release);
    flashmem_source source{};
    source.struct_size = sizeof source;
    source.descriptor = package_.file.get();
    source.offset = package_.offset;
    source.length = size_bytes_;
    flashmem_model* model = nullptr;
    check(flashmem_model_load(engine, &source, &model));
    engine_ = std::move(owned);
    model_.reset(model);
    return model;
  }

  void set_budget(uint64_t budget_bytes) {
    const std::lock_guard lock(mutex_);
    if (engine_) check(flashmem_engine_set_budget(engine_.get(), budget_bytes));
    options_.budget_bytes = budget_bytes;
  }

 private:
  using Engine = std::unique_ptr<flashmem_engine, void (*)(flashmem_engine*)>;
  using Model = std::unique_ptr<flashmem_model, void (*)(flashmem_model*)>;

  const OpenPackage package_;
  const uint64_t size_bytes_;
  std::mutex mutex_;  // Guards the three fields below.
  flashmem_engine_options options_;
  Engine engine_{nullptr, flashmem_engine_release};
  Model model_{nullptr, flashmem_model_release};
};

flashmem_entry_info describe_entry(LazyModel& model, size_t entry) {
  flashmem_entry_info info{};
  info.struct_size = sizeof info;
  check(flashmem_package_get_entry(flashmem_model_package(model.get()), entry, &info));
  return info;
}

// One entry point, called with its input tensors and then its output tensors, at their live shapes.
class EntryFunction {
 public:
  EntryFunction(std::shared_ptr<LazyModel> model, size_t entry)
      : model_(std::move(model)),
        entry_(entry),
        info_(describe_entry(*model_, entry)),
        buffers_(info_.input_count + info_.output_count),
        shapes_(info_) {}

  void call(ffi::PackedArgs arguments) {
    const std::lock_guard lock(mutex_);
    if (static_cast<size_t>(arguments.size()) != buffers_.size()) {
      refuse("this function takes " + std::to_string(buffers_.size()) +
             " tensors; call it through a Relax virtual machine");
    }
    for (int i = 0; i < arguments.size(); ++i) {
      const DLTensor& tensor = *arguments[i].cast<DLTensor*>();
      if (tensor.device.device_type != kDLCPU || !ffi::IsContiguous(tensor)) {
        refuse(
            "a tensor is not contiguous host memory; make the virtual machine and its inputs "
            "on tvm.cpu(), and FlashMem moves them to the GPU");
      }
      buffers_[i] = {static_cast<char*>(tensor.data) + tensor.byte_offset,
                     ffi::GetDataSize(tensor)};
      if (static_cast<size_t>(i) < info_.input_count) take_shape(i, tensor);
    }
    flashmem_run_options run{};
    run.struct_size = sizeof run;
    run.entry = entry_;
    run.inputs = buffers_.data();
    run.input_count = info_.input_count;
    run.outputs = buffers_.data() + info_.input_count;
    run.output_count = buffers_.size() - info_.input_count;
    shapes_.attach(run);
    check(flashmem_run(model_->get(), &run));
    for (size_t i = 0; i < info_.output_count; ++i) {
      const size_t number = info_.input_count + i;
      const DLTensor& tensor = *arguments[static_cast<int>(number)].cast<DLTensor*>();
      const uint64_t* live = shapes_.sizes(number);
      if (!varies(info_.outputs[i], info_.min_outputs[i]) ||
          std::equal(live, live + shapes_.rank(number), tensor.shape, tensor.shape + tensor.ndim,
                     [](uint64_t a, int64_t b) { return a == static_cast<uint64_t>(b); })) {
        continue;
      }
      refuse(std::string("output '") + info_.outputs[i].name + "' has shape " +
             shapes_.to_json(number).text + " in this run; give a tensor of that shape");
    }
  }

 private:
  static bool varies(const flashmem_tensor_info& most, const flashmem_tensor_info& least) {
    return !std::equal(most.shape, most.shape + most.rank, least.shape);
  }

  // A fixed input need only have the right number of bytes.
  void take_shape(size_t input, const DLTensor& tensor) {
    const flashmem_tensor_info& ours = info_.inputs[input];
    if (!varies(ours, info_.min_inputs[input])) {
      std::copy_n(ours.shape, ours.rank, shapes_.sizes(input));
    } else if (static_cast<size_t>(tensor.ndim) == ours.rank) {
      std::copy_n(tensor.shape, ours.rank, shapes_.sizes(input));
    } else {
      refuse(std::string("input '") + ours.name + "' has " + std::to_string(tensor.ndim) +
             " axes; give a tensor with " + std::to_string(ours.rank));
    }
  }

  const std::shared_ptr<LazyModel> model_;
  const size_t entry_;
  const flashmem_entry_info info_;
  std::mutex mutex_;  // Guards the fields below, which are kept so that a run allocates nothing.
  std::vector<flashmem_buffer> buffers_;
  Shapes shapes_;
};

ffi::String describe_stats(LazyModel& model) {
  flashmem_model_stats stats{};
  stats.struct_size = sizeof stats;
  check(flashmem_model_get_stats(model.get(), &stats));
  return json::describe(stats).text;
}

class Executor final : public ffi::ModuleObj {
 public:
  // `temporary` is a file to remove with this module, or empty.
  Executor(Description description, OpenPackage package, std::string temporary)
      : description_(std::move(description)),
        model_(std::make_shared<LazyModel>(description_, std::move(package))),
        temporary_(std::move(temporary)) {}
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor() {
    if (!temporary_.empty() && getpid() == owner_) unlink(temporary_.c_str());
  }

  const char* kind() const final { return "flashmem"; }
  int GetPropertyMask() const final {
    return ffi::Module::kBinarySerializable | ffi::Module::kRunnable;
  }
  ffi::Bytes SaveToBytes() const final { return description_.text; }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    const auto model = model_;
    if (name == "flashmem_stats") {
      return ffi::Function::FromTyped([model] { return describe_stats(*model); });
    }
    if (name == "flashmem_set_budget") {
      return ffi::Function::FromTyped([model](int64_t budget_bytes) {
        if (budget_bytes < 0) refuse("a budget cannot be negative; give bytes, or 0 for no limit");
        model->set_budget(static_cast<uint64_t>(budget_bytes));
      });
    }
    for (size_t entry = 0; entry < description_.entries; ++entry) {
      if (name != description_.link.symbol + "_" + std::to_string(entry)) continue;
      return ffi::Function::FromPacked(
          [function = std::make_shared<EntryFunction>(model, entry)](
              ffi::PackedArgs arguments, ffi::Any*) { function->call(arguments); });
    }
    return std::nullopt;
  }

 private:
  Description description_;
  std::shared_ptr<LazyModel> model_;
  std::string temporary_;
  pid_t owner_ = getpid();  // A forked child leaves the file to its parent.
};

// For a package at `path`. Unless that is its side file, the module owns the file.
ffi::Module create_executor(const ffi::Bytes& saved, const ffi::Bytes& path) {
  Description description(saved);
  OpenPackage package = open_package_at(description.link, path, 0);
  if (!package.file) refuse(std::string(path) + " changed while it was in use; transform again");
  std::string temporary = description.link.side_file.empty() ? std::string(path) : "";
  return ffi::Module(
      ffi::make_object<Executor>(std::move(description), std::move(package), std::move(temporary)));
}

// Opens the file at once, since the library may be moved or deleted as soon as it is loaded.
ffi::Module load_executor(const ffi::Bytes& saved) {
  Description description(saved);
  OpenPackage package = find_package(description.link);
  return ffi::Module(ffi::make_object<Executor>(std::move(description), std::move(package), ""));
}

}  // namespace
}  // namespace flashmem

TVM_FFI_DLL_EXPORT_TYPED_FUNC(create_executor, flashmem::create_executor)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(load_executor, flashmem::load_executor)

TVM_FFI_STATIC_INIT_BLOCK() {
  tvm::ffi::Function::SetGlobal("ffi.Module.load_from_bytes.flashmem",
                                tvm::ffi::Function::FromTyped(flashmem::load_executor),
                                /*override=*/true);
}
