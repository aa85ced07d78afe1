// The native methods of org.flashmem.Engine and Model, and the library's entry point.
#include <vector>

#include "flashmem_text.h"
#include "java.h"

namespace flashmem::jni {
namespace {

flashmem_engine* engine(jlong handle) { return from_handle<flashmem_engine>(handle); }
flashmem_model* model(jlong handle) { return from_handle<flashmem_model>(handle); }

jlong create(JNIEnv* env, jclass, jlong budget_bytes, jint device, jint route, jint launches,
             jlong flops, jbyteArray cache_dir, jint api, jboolean start_early,
             jboolean low_priority) {
  return guarded(env, [&] {
    const std::string folder = to_text(env, cache_dir);
    flashmem_engine_options options{};
    options.struct_size = sizeof options;
    options.budget_bytes = budget_bytes;
    options.device_type = device;
    options.upload_route = route;
    options.max_queued_launches = launches;
    options.max_queued_flops = flops;
    options.api = api;
    options.start_early = start_early;
    options.low_priority = low_priority;
    options.cache_dir = cache_dir ? folder.c_str() : nullptr;
    flashmem_engine* created = nullptr;
    check(flashmem_engine_create(&options, &created));
    return to_handle(created);
  });
}

jlong load(jlong handle, flashmem_source source) {
  source.struct_size = sizeof source;
  flashmem_model* loaded = nullptr;
  check(flashmem_model_load(engine(handle), &source, &loaded));
  return to_handle(loaded);
}

jlong load_file(JNIEnv* env, jobject, jlong handle, jbyteArray path, jint descriptor, jlong offset,
                jlong length) {
  return guarded(env, [&] {
    const std::string name = to_text(env, path);
    flashmem_source source{};
    source.path = path ? name.c_str() : nullptr;
    source.descriptor = descriptor;
    source.offset = offset;
    source.length = length;
    return load(handle, source);
  });
}

jlong load_memory(JNIEnv* env, jobject, jlong handle, jobject memory) {
  return guarded(env, [&] {
    flashmem_source source{};
    source.memory = env->GetDirectBufferAddress(memory);
    source.length = env->GetDirectBufferCapacity(memory);
    if (!source.memory) throw Failure{FLASHMEM_BAD_PACKAGE, "the buffer is empty; give a package"};
    return load(handle, source);
  });
}

jbyteArray device_name(JNIEnv* env, jobject, jlong handle) {
  return guarded(env, [&] {
    return to_bytes(env,
                    get<flashmem_device_info>(flashmem_engine_get_device, engine(handle)).name);
  });
}

jbyteArray api_reason(JNIEnv* env, jobject, jlong handle) {
  return guarded(env, [&] {
    return to_bytes(
        env, get<flashmem_engine_stats>(flashmem_engine_get_stats, engine(handle)).api_reason);
  });
}

template <uint64_t flashmem_engine_stats::*Field>
jlong statistic(JNIEnv* env, jobject, jlong handle) {
  return guarded(env, [&] {
    return static_cast<jlong>(
        get<flashmem_engine_stats>(flashmem_engine_get_stats, engine(handle)).*Field);
  });
}

void set_budget(JNIEnv* env, jobject, jlong handle, jlong budget_bytes) {
  guarded(env, [&] { check(flashmem_engine_set_budget(engine(handle), budget_bytes)); });
}

void set_pipeline(JNIEnv* env, jobject, jlong handle, jlongArray handles, jobjectArray) {
  guarded(env, [&] {
    std::vector<flashmem_model*> models(env->GetArrayLength(handles));
    for (size_t i = 0; i < models.size(); ++i) {
      jlong member = 0;
      env->GetLongArrayRegion(handles, static_cast<jsize>(i), 1, &member);
      check(env);
      models[i] = model(member);
    }
    check(flashmem_engine_set_pipeline(engine(handle), models.data(), models.size()));
  });
}

jint find_entry(JNIEnv* env, jobject, jlong handle, jbyteArray name) {
  return guarded(env, [&] {
    size_t index = 0;
    check(flashmem_package_find_entry(flashmem_model_package(model(handle)),
                                      to_text(env, name).c_str(), nullptr, 0, &index));
    return static_cast<jint>(index);
  });
}

jlong min_budget_bytes(JNIEnv* env, jobject, jlong handle) {
  return guarded(env, [&] {
    const flashmem_package* package = flashmem_model_package(model(handle));
    return static_cast<jlong>(
        get<flashmem_package_info>(flashmem_package_get_info, package).min_budget_bytes);
  });
}

// A function of the C API that takes only a handle, and gives a status.
template <typename T, flashmem_status (*Function)(T*)>
void checked(JNIEnv* env, jobject, jlong handle) {
  guarded(env, [&] { check(Function(from_handle<T>(handle))); });
}

void release_model(JNIEnv*, jclass, jlong handle, jlong text, jobject) {
  flashmem_text_release(from_handle<flashmem_text>(text));
  flashmem_model_release(model(handle));
}

void bind_all(JNIEnv* env) {
  jclass exception = env->FindClass("org/flashmem/FlashMemException");
  check(env);
  exception_class = static_cast<jclass>(env->NewGlobalRef(exception));
  exception_constructor = env->GetMethodID(exception, "<init>", "(I[B)V");
  check(env);
  using Stats = flashmem_engine_stats;
  bind(env, "org/flashmem/Engine",
       {
           method("create", "(JIIIJ[BIZZ)J", create),
           method("release", "(J)V", plain<flashmem_engine, flashmem_engine_release>),
           method("loadFile", "(J[BIJJ)J", load_file),
           method("loadMemory", "(JLjava/nio/ByteBuffer;)J", load_memory),
           method("deviceName", "(J)[B", device_name),
           method("api", "(J)J", statistic<&Stats::api>),
           method("apiReason", "(J)[B", api_reason),
           method("budgetBytes", "(J)J", statistic<&Stats::budget_bytes>),
           method("usedBytes", "(J)J", statistic<&Stats::used_bytes>),
           method("peakBytes", "(J)J", statistic<&Stats::peak_bytes>),
           method("setBudget", "(JJ)V", set_budget),
           method("trim", "(J)V", checked<flashmem_engine, flashmem_engine_trim>),
           method("setPipeline", "(J[J[Lorg/flashmem/Model;)V", set_pipeline),
           method("close", "(J)V", plain<flashmem_engine, flashmem_engine_close>),
       });
  bind(env, "org/flashmem/Model",
       {
           method("release", "(JJLjava/nio/ByteBuffer;)V", release_model),
           method("openText", "(J)J", open_text),
           method("findEntry", "(J[B)I", find_entry),
           method("minBudgetBytes", "(J)J", min_budget_bytes),
           method("prefetch", "(J)V", checked<flashmem_model, flashmem_model_prefetch>),
           method("resetState", "(J)V", checked<flashmem_model, flashmem_model_reset_state>),
           method("close", "(J)V", plain<flashmem_model, flashmem_model_close>),
       });
  bind_request(env);
  bind_text(env);
}

}  // namespace
}  // namespace flashmem::jni

extern "C" JNIEXPORT jint JNI_OnLoad(JavaVM* machine, void*) {
  JNIEnv* env = nullptr;
  if (machine->GetEnv(reinterpret_cast<void**>(&env), JNI_VERSION_1_6) != JNI_OK) return JNI_ERR;
  try {
    flashmem::jni::bind_all(env);
  } catch (const flashmem::jni::Pending&) {
    return JNI_ERR;
  }
  return JNI_VERSION_1_6;
}
