// One device, one budget, any number of models, and the queue of their runs.
#pragma once

#include "engine/run_queue.h"

namespace flashmem {

// Every public method is safe from any thread.
class Engine {
 public:
  explicit Engine(const flashmem_engine_options& options);
  ~Engine();

  void close() noexcept;
  flashmem_device_info device_info();
  flashmem_engine_stats stats();
  void set_budget(uint64_t budget_bytes);
  void trim();
  void set_pipeline(std::vector<Model*> models);

  // This is in loading.cc, with the choice of an API.
  std::shared_ptr<Model> load(const flashmem_source& where);
  void close(Model& model) noexcept;
  flashmem_model_stats stats(const Model& model);
  void prefetch(Model& model);
  // Reads the heat of a range of the chosen pages into `to`, or else sets it from `from`.
  void copy_heat(Model& model, uint64_t first, uint64_t count, float* to, const float* from);
  void read_attachment(Model& model, size_t index, void* to, uint64_t size_bytes);

  // These, and the private methods for states, are in states.cc.
  void charge(Model& model, uint64_t size_bytes);
  void refund(Model& model, uint64_t size_bytes) noexcept;
  void reset_state(Model& model);
  State& create_state(Model& model);
  void release(Model& model, State& state) noexcept;
  // Reads a range of a buffer into `to`, or else writes it from `from`.
  void copy_state(Model& model, State& state, size_t buffer, uint64_t offset, uint64_t size_bytes,
                  void* to, const void* from);

  // A null state is the model's own. With `spans`, the run is traced into it.
  void run(Model& model, const flashmem_run_options& options, State* state,
           std::vector<flashmem_span>* spans = nullptr);
  // The run must not be queued already, and must live until it has ended.
  void submit(Model& model, const flashmem_run_options& options, State* state, Run& run);
  bool is_queued(const Run& run);
  // Throws the run's failure, if any.
  void wait(Run& run);
  void cancel(Run& run, bool and_wait);

 private:
  using Turn = RunQueue::Turn;

  // Everything that touches the device, so that closing can free it while handles live on.
  struct Machine {
    Machine(Engine& engine, std::unique_ptr<Device> opened);
    std::unique_ptr<Device> device;
    Route route;
    Streamer streamer;
    Pager pager;
    Executor executor;
  };

  // A package that is being loaded.
  struct Loading;

  void open_first_machine();
  std::unique_ptr<Machine> open_machine(uint64_t api, uint32_t device_type);
  void use_machine(Lock& lock, std::unique_ptr<Machine> machine, const char* reason);
  bool may_change_api() const { return options_.api == FLASHMEM_API_AUTO && models_.empty(); }
  void change_api(Lock& lock, const char* reason);
  std::shared_ptr<Model> load_here(Lock& lock, Turn& turn, Loading& loading);
  void build_kernels(Lock& lock, Turn& turn, Model& model, Loading& loading, Charge scratch);
  void settle_builds(Lock& lock);
  void charge_own_bytes();

  void refuse_inside_run();
  void require_open(const Model* model) const;
  uint64_t own_bytes() const { return kEngineBytes + machine_->device->own_bytes(); }
  uint64_t fixed_bytes() const;
  uint64_t min_working_bytes() const;
  void require_budget(uint64_t budget_bytes, const Package* added) const;
  void drain_to_fit(Turn& turn, uint64_t budget_bytes, uint64_t extra_bytes);
  Charge set_aside(Lock& lock, uint64_t wanted_bytes);
  void close_deferred(Lock& lock, const Run& run);
  // Returns its source.
  std::unique_ptr<Source> unload(Lock& lock, Model& model);

  void grow(Lock& lock, Turn& turn, Model& model, size_t states, uint64_t caller_bytes,
            const char* what);
  void recharge(Model& model);
  void allocate(const Model& model, State& state);
  void zero(const Model& model, const State& state);
  void add_state(Lock& lock, Turn& turn, Model& model, State& state, const char* what);
  State* state_for_run(Lock& lock, Model& model, State* named);
  void free_released_states(Model& model) noexcept;

  const flashmem_engine_options options_;
  const std::string cache_dir_;
  Ledger ledger_;
  Charge own_charge_;

  std::mutex resize_mutex_;  // Lets one change of the fixed bytes or budget decide. Taken first.
  std::mutex mutex_;         // Guards every field below.
  std::condition_variable progress_;  // Wakes the thread that has the turn.
  Models models_;
  RunQueue runs_{mutex_, progress_, models_};
  bool closed_ = false;
  flashmem_device_info device_info_{};
  flashmem_engine_stats stats_{};  // What outlives the machine.
  std::unique_ptr<Machine> machine_;
};

}  // namespace flashmem
