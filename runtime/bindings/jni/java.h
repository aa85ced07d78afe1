// What every native method needs from JNI: handles, text, and failures as Java exceptions.
#pragma once

#include <jni.h>

#include <cstdint>
#include <cstring>
#include <exception>
#include <initializer_list>
#include <string>
#include <string_view>

#include "flashmem.h"

namespace flashmem::jni {

// Set once, when the library loads.
inline jclass exception_class;
inline jmethodID exception_constructor;

// `message` must outlive the throw.
struct Failure {
  flashmem_status status;
  const char* message;
};
// A JNI call has failed, and has left its own exception pending.
struct Pending {};

inline void check(flashmem_status status) {
  if (status != FLASHMEM_OK) throw Failure{status, flashmem_last_error()};
}

inline void check(JNIEnv* env) {
  if (env->ExceptionCheck()) throw Pending{};
}

template <typename T>
T* from_handle(jlong handle) {
  return reinterpret_cast<T*>(static_cast<intptr_t>(handle));  // NOLINT(performance-no-int-to-ptr)
}

inline jlong to_handle(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

// Null, with an exception pending, if the Java heap is full.
inline jbyteArray to_bytes(JNIEnv* env, std::string_view text) {
  const auto size = static_cast<jsize>(text.size());
  jbyteArray bytes = env->NewByteArray(size);
  if (bytes) env->SetByteArrayRegion(bytes, 0, size, reinterpret_cast<const jbyte*>(text.data()));
  return env->ExceptionCheck() ? nullptr : bytes;
}

inline std::string to_text(JNIEnv* env, jbyteArray bytes) {
  if (!bytes) return {};
  std::string text(env->GetArrayLength(bytes), '\0');
  env->GetByteArrayRegion(bytes, 0, static_cast<jsize>(text.size()),
                          reinterpret_cast<jbyte*>(text.data()));
  check(env);
  return text;
}

inline void raise(JNIEnv* env, const Failure& failure) {
  jbyteArray message = to_bytes(env, failure.message);
  if (!message) return;
  jobject exception = env->NewObject(exception_class, exception_constructor,
                                     static_cast<jint>(failure.status), message);
  if (exception) env->Throw(static_cast<jthrowable>(exception));
}

// The body of a native method. No C++ exception leaves it.
template <typename Body>
auto guarded(JNIEnv* env, Body body) noexcept -> decltype(body()) {
  try {
    return body();
  } catch (const Failure& failure) {
    raise(env, failure);
  } catch (const std::exception&) {
    raise(env, {FLASHMEM_OUT_OF_MEMORY, "the host is out of memory; free some"});
  } catch (const Pending&) {
  }
  return decltype(body())();
}

// Calls a getter whose last parameter is a struct that can grow.
template <typename T, typename Getter, typename... Arguments>
T get(Getter getter, Arguments... arguments) {
  T result{};
  result.struct_size = sizeof result;
  check(getter(arguments..., &result));
  return result;
}

// A function of the C API that takes only a handle, and cannot fail.
template <typename T, void (*Function)(T*)>
void plain(JNIEnv*, jobject, jlong handle) {
  Function(from_handle<T>(handle));
}

// The JDK declares the strings of this struct without const, and the NDK with it.
template <typename Function>
JNINativeMethod method(const char* name, const char* signature, Function* function) {
  return {const_cast<char*>(name), const_cast<char*>(signature), reinterpret_cast<void*>(function)};
}

// Returns the class.
inline jclass bind(JNIEnv* env, const char* name, std::initializer_list<JNINativeMethod> methods) {
  jclass found = env->FindClass(name);
  check(env);
  env->RegisterNatives(found, methods.begin(), static_cast<jint>(methods.size()));
  check(env);
  return found;
}

// The inputs of a request's next run.
flashmem_run_options inputs_of(jlong request);
void bind_request(JNIEnv* env);
void bind_text(JNIEnv* env);
jlong open_text(JNIEnv* env, jobject, jlong model);

}  // namespace flashmem::jni
