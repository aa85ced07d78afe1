// Eight threads run, submit, cancel, resize, trim, prefetch, make states, load and close at random
// on one engine. Usage: stress SECONDS SMALLEST_BUDGET PACKAGE...
#include <dlfcn.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <random>
#include <thread>

#include "sample.h"
#include "spy.h"

namespace {

using SharedModel = std::shared_ptr<flashmem_model>;

struct World {
  flashmem_engine* engine = nullptr;
  uint64_t smallest_bytes = 0;
  std::vector<const char*> paths;
  std::mutex mutex;  // Guards models.
  std::vector<SharedModel> models;
  std::atomic<int> right{0}, cancelled{0}, closed{0};

  SharedModel model(size_t index) {
    const std::lock_guard lock(mutex);
    return models[index];
  }

  // Another thread's reload may briefly hold a second copy, which a small budget refuses.
  void reload(size_t index, const Sample& sample) {
    flashmem_model_close(model(index).get());
    flashmem_model* loaded = nullptr;
    count(sample.load(engine, &loaded));
    if (!loaded) return;
    SharedModel fresh(loaded, flashmem_model_release);
    const std::lock_guard lock(mutex);
    models[index].swap(fresh);
  }

  void count(flashmem_status status) {
    cancelled += status == FLASHMEM_CANCELLED;
    closed += status == FLASHMEM_CLOSED;
    require(status == FLASHMEM_OK || status == FLASHMEM_CANCELLED || status == FLASHMEM_CLOSED ||
                status == FLASHMEM_BUDGET_TOO_SMALL,
            "only the expected failures happen");
  }

  void count_run(flashmem_status status) {
    require(status != FLASHMEM_BUDGET_TOO_SMALL, "a loaded model always has room to run");
    right += status == FLASHMEM_OK;
    count(status);
  }
};

// Its last run races with the state's release.
void use_state(World& world, flashmem_model* model, Sample& sample, int64_t priority) {
  flashmem_state* state = nullptr;
  world.count(flashmem_model_reset_state(model));
  world.count(flashmem_state_create(model, &state));
  if (!state) return;
  const flashmem_status charged = flashmem_model_charge(model, 60'000);
  world.count(charged);
  for (int i = 0; i < 3; ++i) world.count_run(sample.run(model, priority, state));
  if (charged == FLASHMEM_OK) flashmem_model_refund(model, 60'000);
  float first = 0;
  world.count(flashmem_state_read(state, 1, 0, &first, sizeof first));
  flashmem_run_options run = sample.prepare(priority);
  run.state = state;
  flashmem_request* request = nullptr;
  world.count(flashmem_submit(model, &run, &request));
  flashmem_state_release(state);
  if (request) world.count_run(sample.checked(flashmem_request_wait(request)));
  flashmem_request_release(request);
}

// Returns false once the engine is closed.
bool act(World& world, std::vector<Sample>& samples, std::mt19937& random) {
  const size_t index = random() % samples.size();
  const SharedModel model = world.model(index);
  Sample& sample = samples[index];
  const auto priority = static_cast<int64_t>(random() % 3);
  const auto action = random() % 32;
  flashmem_package_info info{};
  info.struct_size = sizeof info;
  flashmem_package_get_info(flashmem_model_package(model.get()), &info);
  if (info.state_bytes != 0 && action < 9) {
    use_state(world, model.get(), sample, priority);
  } else if (info.state_bytes != 0 && action < 12) {  // The model's own may find no room.
    world.count(sample.run(model.get(), priority));
  } else if (action < 12) {
    world.count_run(sample.run(model.get(), priority));
  } else if (action < 25) {
    const flashmem_run_options run = sample.prepare(priority);
    flashmem_request* request = nullptr;
    world.count(flashmem_submit(model.get(), &run, &request));
    if (request && action < 18) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 10'000));
      flashmem_request_cancel(request);
    }
    if (request) world.count_run(sample.checked(flashmem_request_wait(request)));
    flashmem_request_release(request);
  } else if (action < 26) {
    world.count(flashmem_engine_trim(world.engine));
  } else if (action < 28) {
    const uint64_t extra_bytes = random() % 3 == 0 ? 0 : random() % world.smallest_bytes;
    world.count(flashmem_engine_set_budget(world.engine, world.smallest_bytes + extra_bytes));
  } else if (action < 30) {
    world.count(flashmem_model_prefetch(model.get()));
  } else if (action < 31) {
    const SharedModel other = world.model(random() % samples.size());
    const std::array<flashmem_model*, 2> pipeline{model.get(), other.get()};
    world.count(flashmem_engine_set_pipeline(world.engine, pipeline.data(), pipeline.size()));
  } else {
    world.reload(index, sample);
  }
  const flashmem_engine_stats stats = engine_stats(world.engine);
  require(stats.used_bytes <= stats.budget_bytes, "the budget holds");
  return stats.used_bytes != 0;
}

}  // namespace

int main(int count, char** arguments) {
  void* library = dlopen(spy_library(), RTLD_NOW);
  require(count >= 4 && library,
          "usage: FLASHMEM_OPENCL_LIBRARY=SPY stress SECONDS BUDGET PACKAGE");
  const SpyState& spy = *reinterpret_cast<decltype(&spy_state)>(dlsym(library, "spy_state"))();
  World world;
  world.smallest_bytes = std::strtoull(arguments[2], nullptr, 10);
  world.paths.assign(arguments + 3, arguments + count);
  world.models.resize(world.paths.size());
  require(create_engine(2 * world.smallest_bytes, &world.engine) == FLASHMEM_OK, "create");
  for (size_t i = 0; i < world.paths.size(); ++i) {
    Sample sample(world.paths[i]);
    world.reload(i, sample);
    require(sample.run(world.models[i].get()) == FLASHMEM_OK, "run alone");
  }

  std::vector<std::thread> threads(8);
  for (size_t seed = 0; seed < threads.size(); ++seed) {
    threads[seed] = std::thread([&world, seed] {
      std::vector<Sample> samples(world.paths.begin(), world.paths.end());
      std::mt19937 random(seed);
      while (act(world, samples, random)) continue;
    });
  }
  std::this_thread::sleep_for(std::chrono::seconds(std::strtol(arguments[1], nullptr, 10)));
  flashmem_engine_close(world.engine);
  for (std::thread& thread : threads) thread.join();

  const flashmem_engine_stats stats = engine_stats(world.engine);
  require(spy.objects == 0 && spy.device_bytes == 0, "no OpenCL object leaks");
  require(static_cast<uint64_t>(spy.peak_bytes) <= 2 * world.smallest_bytes, "the peak holds");
  std::printf("{\"right\": %d, \"cancelled\": %d, \"closed\": %d, \"preemptions\": %d}\n",
              world.right.load(), world.cancelled.load(), world.closed.load(),
              static_cast<int>(stats.preemptions));
  world.models.clear();
  flashmem_engine_release(world.engine);
}
