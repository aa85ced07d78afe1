// The native half of org.flashmem.Request: its tensors' memory, and runs that touch no Java object.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "java.h"

namespace flashmem::jni {
namespace {

constexpr uint64_t kTensorAlignmentBytes = 64;

jmethodID add_tensor;

uint64_t padded(uint64_t size_bytes) {
  return (size_bytes / kTensorAlignmentBytes + 1) * kTensorAlignmentBytes;
}

// Zeroed memory, whose pages can go back to the system while its addresses stay valid.
class Pages {
 public:
  explicit Pages(uint64_t size_bytes) : size_bytes_(size_bytes) {
    if (size_bytes > INT32_MAX) {
      throw Failure{FLASHMEM_UNSUPPORTED,
                    "the inputs and outputs exceed the 2 GiB of a Java buffer; use the C API"};
    }
    data_ = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data_ == MAP_FAILED) throw std::bad_alloc();
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { munmap(data_, size_bytes_); }

  char* data() const { return static_cast<char*>(data_); }
  uint64_t size_bytes() const { return size_bytes_; }
  // All but the pages that hold the first `kept_bytes`.
  void discard(uint64_t kept_bytes) const {
    const auto page_bytes = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
    const uint64_t start = (kept_bytes + page_bytes - 1) / page_bytes * page_bytes;
    if (start < size_bytes_) madvise(data() + start, size_bytes_ - start, MADV_DONTNEED);
  }

 private:
  uint64_t size_bytes_;
  void* data_ = nullptr;
};

// The Java object's lock orders every call on it, except `run` and `await`, which come one at a
// time, and which only `set_cancelled` and `set_priority` overlap.
// Its pages hold every tensor's sizes, and then every tensor's values.
struct Request {
  Request(flashmem_model* owner, size_t index)
      : model(owner),
        entry(get<flashmem_entry_info>(flashmem_package_get_entry, flashmem_model_package(owner),
                                       index)),
        pages(total_bytes()),
        taken_sizes(axes(entry.input_count)) {
    char* next = pages.data() + shape_bytes();
    for (size_t i = 0; i < count(); ++i) {
      std::copy_n(tensor(i).shape, tensor(i).rank, sizes() + axes(i));
      shapes.push_back((i < entry.input_count ? taken_sizes.data() : sizes()) + axes(i));
      buffers.push_back({next, tensor(i).size_bytes});
      next += padded(tensor(i).size_bytes);
    }
    options.struct_size = sizeof options;
    options.entry = index;
    options.inputs = buffers.data();
    options.input_count = entry.input_count;
    options.outputs = buffers.data() + entry.input_count;
    options.output_count = entry.output_count;
    options.input_shapes = shapes.data();
    options.output_shapes = shapes.data() + entry.input_count;
    options.user = this;
  }
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request() { flashmem_request_release(submitted); }

  size_t count() const { return entry.input_count + entry.output_count; }
  const flashmem_tensor_info& tensor(size_t i) const {
    return i < entry.input_count ? entry.inputs[i] : entry.outputs[i - entry.input_count];
  }
  const flashmem_tensor_info& least(size_t i) const {
    return i < entry.input_count ? entry.min_inputs[i] : entry.min_outputs[i - entry.input_count];
  }
  // Of the first `tensors` together.
  size_t axes(size_t tensors) const {
    size_t total = 0;
    for (size_t i = 0; i < tensors; ++i) total += tensor(i).rank;
    return total;
  }
  uint64_t* sizes() const { return reinterpret_cast<uint64_t*>(pages.data()); }
  uint64_t shape_bytes() const { return padded(axes(count()) * sizeof(uint64_t)); }
  uint64_t total_bytes() const {
    uint64_t total = shape_bytes();
    for (size_t i = 0; i < count(); ++i) total += padded(tensor(i).size_bytes);
    return total;
  }

  flashmem_model* const model;
  const flashmem_entry_info entry;
  const Pages pages;
  // The inputs' sizes as a run began, which Java then cannot change under it.
  std::vector<uint64_t> taken_sizes;
  std::vector<uint64_t*> shapes;
  std::vector<flashmem_buffer> buffers;
  flashmem_run_options options{};
  flashmem_request* submitted = nullptr;  // Used again by every submission.
  bool discarded = false;
  std::atomic<int64_t> priority{0};
  std::atomic<bool> cancelled{false};
  std::atomic<bool> ended{false};

  jobject listened = nullptr;        // A global reference, from a submission to its delivery.
  Request* next_finished = nullptr;  // Guarded by the mutex of Finished.
};

// Ended runs that have a listener, oldest first.
class Finished {
 public:
  // Never destroyed, because the dispatcher's thread still waits on it when the process exits.
  static Finished& instance() {
    static auto* const finished = new Finished;
    return *finished;
  }

  void push(Request& request) {
    const std::lock_guard lock(mutex_);
    request.next_finished = nullptr;
    (first_ ? last_->next_finished : first_) = &request;
    last_ = &request;
    any_.notify_one();
  }

  Request& pop() {
    std::unique_lock lock(mutex_);
    any_.wait(lock, [&] { return first_ != nullptr; });
    return *std::exchange(first_, first_->next_finished);
  }

 private:
  std::mutex mutex_;
  std::condition_variable any_;
  Request* first_ = nullptr;
  Request* last_ = nullptr;
};

Request& request_of(jlong handle) { return *from_handle<Request>(handle); }

flashmem_run_options next_run(Request& request) {
  std::copy_n(request.sizes(), request.taken_sizes.size(), request.taken_sizes.begin());
  flashmem_run_options options = request.options;
  options.priority = request.priority;
  options.interrupted = [](void* user) -> int { return static_cast<Request*>(user)->cancelled; };
  options.finished = [](void* user) {
    Request& ended = *static_cast<Request*>(user);
    ended.ended = true;
    if (ended.listened) Finished::instance().push(ended);
  };
  return options;
}

jlong create(JNIEnv* env, jobject, jlong model, jint entry) {
  return guarded(env, [&] {
    Finished::instance();  // Made here, where allocating may fail.
    return to_handle(new Request(from_handle<flashmem_model>(model), entry));
  });
}

void release(JNIEnv*, jclass, jlong handle) { delete &request_of(handle); }

jobject wrap(JNIEnv* env, jobject, jlong handle) {
  const Pages& pages = request_of(handle).pages;
  jobject buffer = env->NewDirectByteBuffer(pages.data(), static_cast<jlong>(pages.size_bytes()));
  if (!buffer) delete &request_of(handle);
  return buffer;
}

jlongArray shape_of(JNIEnv* env, const flashmem_tensor_info& tensor) {
  const auto rank = static_cast<jsize>(tensor.rank);
  jlongArray shape = env->NewLongArray(rank);
  check(env);
  const std::vector<jlong> sizes(tensor.shape, tensor.shape + rank);
  if (rank) env->SetLongArrayRegion(shape, 0, rank, sizes.data());
  check(env);
  return shape;
}

void describe_tensor(JNIEnv* env, jobject self, const Request& request, size_t index) {
  const flashmem_tensor_info& tensor = request.tensor(index);
  jbyteArray name = to_bytes(env, tensor.name);
  check(env);
  jbyteArray dtype = to_bytes(env, tensor.dtype);
  check(env);
  jlongArray least = shape_of(env, request.least(index));
  jlongArray most = shape_of(env, tensor);
  const auto offset = static_cast<char*>(request.buffers[index].data) - request.pages.data();
  env->CallVoidMethod(self, add_tensor, static_cast<jboolean>(index < request.entry.input_count),
                      name, dtype, least, most,
                      static_cast<jint>(request.axes(index) * sizeof(uint64_t)),
                      static_cast<jint>(offset), static_cast<jint>(tensor.size_bytes));
  check(env);
  for (jobject local : std::initializer_list<jobject>{name, dtype, least, most})
    env->DeleteLocalRef(local);
}

void describe(JNIEnv* env, jobject self, jlong handle) {
  guarded(env, [&] {
    const Request& request = request_of(handle);
    for (size_t i = 0; i < request.count(); ++i) describe_tensor(env, self, request, i);
  });
}

void set_priority(JNIEnv*, jobject, jlong handle, jlong priority) {
  request_of(handle).priority = priority;
}

void set_cancelled(JNIEnv*, jobject, jlong handle, jboolean cancelled) {
  Request& request = request_of(handle);
  request.cancelled = cancelled != JNI_FALSE;
  if (cancelled) flashmem_request_cancel(request.submitted);
}

void run(JNIEnv* env, jobject, jlong handle) {
  guarded(env, [&] {
    const flashmem_run_options options = next_run(request_of(handle));
    check(flashmem_run(request_of(handle).model, &options));
  });
}

void submit(JNIEnv* env, jobject self, jlong handle, jboolean listened) {
  guarded(env, [&] {
    Request& request = request_of(handle);
    const flashmem_run_options options = next_run(request);
    request.ended = false;
    request.listened = listened ? env->NewGlobalRef(self) : nullptr;
    if (listened && !request.listened) throw std::bad_alloc();
    const flashmem_status status = flashmem_submit(request.model, &options, &request.submitted);
    if (status != FLASHMEM_OK && listened) {
      env->DeleteGlobalRef(std::exchange(request.listened, nullptr));
    }
    check(status);
  });
}

jobject next_finished(JNIEnv* env, jclass) {
  jobject global = std::exchange(Finished::instance().pop().listened, nullptr);
  jobject local = env->NewLocalRef(global);
  env->DeleteGlobalRef(global);
  return local;
}

jboolean has_ended(JNIEnv*, jobject, jlong handle) { return request_of(handle).ended; }

void await(JNIEnv* env, jobject, jlong handle) {
  guarded(env, [&] {
    const Request& request = request_of(handle);
    if (request.discarded) {
      throw Failure{FLASHMEM_CLOSED, "the request was closed, and its outputs with it"};
    }
    check(flashmem_request_wait(request.submitted));
  });
}

void discard(JNIEnv*, jobject, jlong handle) {
  Request& request = request_of(handle);
  flashmem_request_release(std::exchange(request.submitted, nullptr));
  request.discarded = true;
  request.pages.discard(request.shape_bytes());
}

}  // namespace

flashmem_run_options inputs_of(jlong request) { return next_run(request_of(request)); }

void bind_request(JNIEnv* env) {
  jclass type = bind(env, "org/flashmem/Request",
                     {
                         method("release", "(J)V", release),
                         method("nextFinished", "()Lorg/flashmem/Request;", next_finished),
                         method("create", "(JI)J", create),
                         method("wrap", "(J)Ljava/nio/ByteBuffer;", wrap),
                         method("describe", "(J)V", describe),
                         method("setPriority", "(JJ)V", set_priority),
                         method("setCancelled", "(JZ)V", set_cancelled),
                         method("run", "(J)V", run),
                         method("submit", "(JZ)V", submit),
                         method("hasEnded", "(J)Z", has_ended),
                         method("await", "(J)V", await),
                         method("discard", "(J)V", discard),
                     });
  add_tensor = env->GetMethodID(type, "addTensor", "(Z[B[B[J[JIII)V");
  check(env);
}

}  // namespace flashmem::jni
