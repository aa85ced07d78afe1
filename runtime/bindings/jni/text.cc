// The native methods of org.flashmem.Tokenizer and Conversation.
#include <array>
#include <cmath>
#include <deque>
#include <vector>

#include "flashmem_text.h"
#include "java.h"

namespace flashmem::jni {
namespace {

using Ids = std::vector<int32_t>;
using Info = flashmem_conversation_info;

flashmem_text* text(jlong handle) { return from_handle<flashmem_text>(handle); }
flashmem_conversation* conversation(jlong handle) {
  return from_handle<flashmem_conversation>(handle);
}

void check_text(flashmem_status status) {
  if (status != FLASHMEM_OK) throw Failure{status, flashmem_text_last_error()};
}

template <typename T, typename Getter, typename Handle>
T get_text(Getter getter, Handle* handle) {
  T result{};
  result.struct_size = sizeof result;
  check_text(getter(handle, &result));
  return result;
}

flashmem_text_info text_info(jlong handle) {
  return get_text<flashmem_text_info>(flashmem_text_get_info, text(handle));
}

Info conversation_info(jlong handle) {
  return get_text<Info>(flashmem_conversation_get_info, conversation(handle));
}

// Calls `fill(data, capacity, &size)`, with more room if `guess` is too little.
template <typename Sequence, typename Fill>
Sequence collect(size_t guess, Fill fill) {
  Sequence items;
  do {
    items.resize(guess);
    check_text(fill(items.data(), items.size(), &guess));
  } while (guess > items.size());
  items.resize(guess);
  return items;
}

Ids to_ids(JNIEnv* env, jintArray array) {
  Ids ids(env->GetArrayLength(array));
  env->GetIntArrayRegion(array, 0, static_cast<jsize>(ids.size()), ids.data());
  check(env);
  return ids;
}

jintArray to_ints(JNIEnv* env, const int32_t* ids, size_t count) {
  jintArray array = env->NewIntArray(static_cast<jsize>(count));
  check(env);
  env->SetIntArrayRegion(array, 0, static_cast<jsize>(count), ids);
  return array;
}

// Reads an object's fields by name.
class Fields {
 public:
  Fields(JNIEnv* env, jobject object)
      : env_(env), object_(object), class_(env->GetObjectClass(object)) {}

  bool flag(const char* name) const { return env_->GetBooleanField(object_, id(name, "Z")) != 0; }
  jint integer(const char* name) const { return env_->GetIntField(object_, id(name, "I")); }
  jlong wide(const char* name) const { return env_->GetLongField(object_, id(name, "J")); }
  // NaN gives `otherwise`.
  double real(const char* name, double otherwise) const {
    const double value = env_->GetDoubleField(object_, id(name, "D"));
    return std::isnan(value) ? otherwise : value;
  }
  jbyteArray bytes(const char* name) const {
    return static_cast<jbyteArray>(env_->GetObjectField(object_, id(name, "[B")));
  }
  jintArray ints(const char* name) const {
    return static_cast<jintArray>(env_->GetObjectField(object_, id(name, "[I")));
  }

 private:
  jfieldID id(const char* name, const char* type) const {
    jfieldID found = env_->GetFieldID(class_, name, type);
    check(env_);
    return found;
  }

  JNIEnv* env_;
  jobject object_;
  jclass class_;
};

// ---- Tokenizer ----

jintArray encode(JNIEnv* env, jobject, jlong handle, jbyteArray bytes) {
  return guarded(env, [&] {
    const std::string utf8 = to_text(env, bytes);
    const Ids ids = collect<Ids>(utf8.size() + 1, [&](auto... room) {
      return flashmem_text_encode(text(handle), utf8.data(), utf8.size(), room...);
    });
    return to_ints(env, ids.data(), ids.size());
  });
}

jbyteArray decode(JNIEnv* env, jobject, jlong handle, jintArray array, jboolean skip_special) {
  return guarded(env, [&] {
    const Ids ids = to_ids(env, array);
    return to_bytes(env, collect<std::string>(8 * ids.size(), [&](auto... room) {
                      return flashmem_text_decode(text(handle), ids.data(), ids.size(),
                                                  skip_special, room...);
                    }));
  });
}

template <uint64_t flashmem_text_info::*Field>
jint text_figure(JNIEnv* env, jobject, jlong handle) {
  return guarded(env, [&] { return static_cast<jint>(text_info(handle).*Field); });
}

template <const int32_t* flashmem_text_info::*Tokens, size_t flashmem_text_info::*Count>
jintArray special_tokens(JNIEnv* env, jobject, jlong handle) {
  return guarded(env, [&] {
    const flashmem_text_info info = text_info(handle);
    return to_ints(env, info.*Tokens, info.*Count);
  });
}

// ---- Conversation ----

jlong create(JNIEnv* env, jobject, jlong text_handle, jbyteArray system, jobjectArray given,
             jlong priority) {
  return guarded(env, [&] {
    std::deque<std::string> strings;
    const auto keep = [&](jbyteArray bytes) {
      return bytes ? strings.emplace_back(to_text(env, bytes)).c_str() : nullptr;
    };
    std::vector<flashmem_template_value> values(env->GetArrayLength(given));
    for (size_t i = 0; i < values.size(); ++i) {
      if (env->PushLocalFrame(4) != 0) throw Pending{};
      const Fields fields(env, env->GetObjectArrayElement(given, static_cast<jsize>(i)));
      values[i] = {keep(fields.bytes("name")), static_cast<uint32_t>(fields.integer("type")),
                   fields.wide("bits"), 0, keep(fields.bytes("text"))};
      std::memcpy(&values[i].real, &values[i].integer, sizeof(double));
      env->PopLocalFrame(nullptr);
    }
    flashmem_conversation_options options{};
    options.struct_size = sizeof options;
    options.system = keep(system);
    options.values = values.data();
    options.value_count = values.size();
    options.priority = priority;
    flashmem_conversation* created = nullptr;
    check_text(flashmem_conversation_create(text(text_handle), &options, &created));
    return to_handle(created);
  });
}

void release(JNIEnv*, jclass, jlong handle, jobject) {
  flashmem_conversation_release(conversation(handle));
}

// Without a message, continues the tokens.
void begin(JNIEnv* env, jobject, jlong handle, jlong text_handle, jbyteArray message,
           jobject sampling) {
  guarded(env, [&] {
    const Fields given(env, sampling);
    auto chosen = get_text<flashmem_generation>(flashmem_text_get_defaults, text(text_handle));
    chosen.temperature = given.real("temperature", chosen.temperature);
    chosen.top_p = given.real("topP", chosen.top_p);
    chosen.min_p = given.real("minP", chosen.min_p);
    chosen.repetition_penalty = given.real("repetitionPenalty", chosen.repetition_penalty);
    if (const jint top_k = given.integer("topK"); top_k >= 0) chosen.top_k = top_k;
    chosen.max_tokens = given.integer("maxTokens");
    chosen.has_seed = given.flag("hasSeed");
    chosen.seed = given.wide("seed");
    Ids stop_tokens;
    if (jintArray array = given.ints("stopTokens")) {
      stop_tokens = to_ids(env, array);
      chosen.stop_token_count = stop_tokens.size();
      stop_tokens.push_back(0);  // So that an empty list is not NULL.
      chosen.stop_tokens = stop_tokens.data();
    }
    const std::string utf8 = to_text(env, message);
    check_text(message ? flashmem_conversation_reply(conversation(handle), utf8.data(), utf8.size(),
                                                     &chosen)
                       : flashmem_conversation_generate(conversation(handle), &chosen));
  });
}

jbyteArray next(JNIEnv* env, jobject, jlong handle, jintArray result, jboolean wants_text) {
  return guarded(env, [&] {
    const auto step = get_text<flashmem_step>(flashmem_conversation_next, conversation(handle));
    const std::array<jint, 2> numbers{step.token, static_cast<jint>(step.end)};
    env->SetIntArrayRegion(result, 0, numbers.size(), numbers.data());
    check(env);
    return wants_text && step.text_bytes != 0 ? to_bytes(env, {step.text, step.text_bytes})
                                              : nullptr;
  });
}

void feed(JNIEnv* env, jobject, jlong handle, jintArray array, jfloatArray result) {
  guarded(env, [&] {
    const Ids ids = to_ids(env, array);
    std::vector<float> logits(result ? env->GetArrayLength(result) : 0);
    check_text(flashmem_conversation_feed(conversation(handle), ids.data(), ids.size(),
                                          result ? logits.data() : nullptr));
    if (result)
      env->SetFloatArrayRegion(result, 0, static_cast<jsize>(logits.size()), logits.data());
  });
}

void encode_inputs(JNIEnv* env, jobject, jlong handle, jlong request) {
  guarded(env, [&] {
    const flashmem_run_options inputs = inputs_of(request);
    check_text(flashmem_conversation_encode(conversation(handle), &inputs));
  });
}

void rewind_to(JNIEnv* env, jobject, jlong handle, jint length) {
  guarded(env, [&] { check_text(flashmem_conversation_rewind(conversation(handle), length)); });
}

template <flashmem_status (*Function)(flashmem_conversation*, const char*)>
void with_path(JNIEnv* env, jobject, jlong handle, jbyteArray path) {
  guarded(env, [&] { check_text(Function(conversation(handle), to_text(env, path).c_str())); });
}

jintArray tokens(JNIEnv* env, jobject, jlong handle) {
  return guarded(env, [&] {
    const Ids ids = collect<Ids>(conversation_info(handle).length, [&](auto... room) {
      return flashmem_conversation_get_tokens(conversation(handle), room...);
    });
    return to_ints(env, ids.data(), ids.size());
  });
}

template <uint64_t Info::*Field>
jint figure(JNIEnv* env, jobject, jlong handle) {
  return guarded(env, [&] { return static_cast<jint>(conversation_info(handle).*Field); });
}

template <uint64_t Info::*Tokens, double Info::*Ms>
jdouble rate(JNIEnv* env, jobject, jlong handle) {
  return guarded(env, [&] {
    const Info info = conversation_info(handle);
    return info.*Ms > 0 ? 1000 * static_cast<double>(info.*Tokens) / info.*Ms : 0;
  });
}

}  // namespace

jlong open_text(JNIEnv* env, jobject, jlong model) {
  return guarded(env, [&] {
    flashmem_text* opened = nullptr;
    check_text(flashmem_text_open(from_handle<flashmem_model>(model), &opened));
    return to_handle(opened);
  });
}

void bind_text(JNIEnv* env) {
  using Text = flashmem_text_info;
  bind(env, "org/flashmem/Tokenizer",
       {
           method("encode", "(J[B)[I", encode),
           method("decode", "(J[IZ)[B", decode),
           method("vocabularySize", "(J)I", text_figure<&Text::vocabulary>),
           method("maxLength", "(J)I", text_figure<&Text::max_length>),
           method("startTokens", "(J)[I",
                  special_tokens<&Text::start_tokens, &Text::start_token_count>),
           method("stopTokens", "(J)[I",
                  special_tokens<&Text::stop_tokens, &Text::stop_token_count>),
       });
  bind(env, "org/flashmem/Conversation",
       {
           method("create", "(J[B[Lorg/flashmem/Conversation$Value;J)J", create),
           method("release", "(JLorg/flashmem/Tokenizer;)V", release),
           method("begin", "(JJ[BLorg/flashmem/Sampling;)V", begin),
           method("next", "(J[IZ)[B", next),
           method("encode", "(JJ)V", encode_inputs),
           method("feed", "(J[I[F)V", feed),
           method("rewind", "(JI)V", rewind_to),
           method("save", "(J[B)V", with_path<flashmem_conversation_save>),
           method("restore", "(J[B)V", with_path<flashmem_conversation_restore>),
           method("cancel", "(J)V", plain<flashmem_conversation, flashmem_conversation_cancel>),
           method("tokens", "(J)[I", tokens),
           method("length", "(J)I", figure<&Info::length>),
           method("droppedTurns", "(J)I", figure<&Info::dropped_turns>),
           method("prefillRate", "(J)D", rate<&Info::prompt_tokens, &Info::prompt_ms>),
           method("decodeRate", "(J)D", rate<&Info::decode_tokens, &Info::decode_ms>),
           method("close", "(J)V", plain<flashmem_conversation, flashmem_conversation_close>),
       });
}

}  // namespace flashmem::jni
