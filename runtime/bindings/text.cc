// flashmem_text.h as tvm-ffi modules. Text travels as UTF-8 bytes, and token ids as int32 bytes.
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "calls.h"
#include "flashmem_text.h"
#include "json.h"

namespace flashmem {
namespace {

namespace ffi = tvm::ffi;
using Ids = std::vector<int32_t>;

// A signal's handler has raised during this thread's call, when the host is Python.
thread_local bool signalled = false;

int check_signals(void*) { return static_cast<int>(signalled = TVMFFIEnvCheckSignals() != 0); }

void check(flashmem_status status) {
  if (std::exchange(signalled, false)) throw ffi::EnvErrorAlreadySet();
  if (status != FLASHMEM_OK) refuse(flashmem_text_last_error());
}

template <typename T, typename Getter, typename Handle>
T get(Getter getter, Handle* handle) {
  T result{};
  result.struct_size = sizeof result;
  check(getter(handle, &result));
  return result;
}

// Calls `write(to, capacity, &size)` until the result fits.
template <typename T, typename Write>
ffi::Bytes whole(size_t guess, Write write) {
  std::vector<T> items;
  size_t size = guess;
  do {
    items.resize(size);
    check(write(items.data(), items.size(), &size));
  } while (size > items.size());
  return {reinterpret_cast<const char*>(items.data()), size * sizeof(T)};
}

// The result's `data()` is never null.
Ids ids_of(const ffi::Bytes& bytes) {
  Ids ids(bytes.size() / sizeof(int32_t) + 1);
  ids.pop_back();
  std::memcpy(ids.data(), bytes.data(), ids.size() * sizeof(int32_t));
  return ids;
}

struct Text {
  std::shared_ptr<flashmem_model> model;  // Outlives the rest.
  std::unique_ptr<flashmem_text, void (*)(flashmem_text*)> handle;
};

struct Chat {
  std::shared_ptr<Text> text;
  std::unique_ptr<flashmem_conversation, void (*)(flashmem_conversation*)> handle;

  flashmem_step next() const {
    return get<flashmem_step>(flashmem_conversation_next, handle.get());
  }
};

// The message, temperature, top_k, top_p, min_p, repetition_penalty, max_tokens, seed and stop
// tokens. None is the model's own setting, and as the message it means `generate`.
void begin(const Chat& chat, ffi::PackedArgs arguments) {
  auto generation = get<flashmem_generation>(flashmem_text_get_defaults, chat.text->handle.get());
  int index = 1;
  const auto take = [&](auto& field) {
    const ffi::AnyView given = arguments[index++];
    if (given != nullptr) field = given.cast<std::remove_reference_t<decltype(field)>>();
    return given != nullptr;
  };
  take(generation.temperature);
  take(generation.top_k);
  take(generation.top_p);
  take(generation.min_p);
  take(generation.repetition_penalty);
  take(generation.max_tokens);
  int64_t seed = 0;
  generation.has_seed = take(seed);
  generation.seed = seed;
  Ids stop_tokens;
  if (ffi::Bytes bytes; take(bytes)) {
    stop_tokens = ids_of(bytes);
    generation.stop_tokens = stop_tokens.data();
    generation.stop_token_count = stop_tokens.size();
  }
  if (arguments[0] == nullptr) {
    return check(flashmem_conversation_generate(chat.handle.get(), &generation));
  }
  const auto message = arguments[0].cast<ffi::Bytes>();
  check(
      flashmem_conversation_reply(chat.handle.get(), message.data(), message.size(), &generation));
}

void feed(const Chat& chat, const ffi::Bytes& bytes, DLTensor* logits) {
  const Ids ids = ids_of(bytes);
  const flashmem_buffer room = host_buffer(logits);
  const auto info = get<flashmem_text_info>(flashmem_text_get_info, chat.text->handle.get());
  if (room.size_bytes != info.vocabulary * sizeof(float)) {
    refuse("the logits' tensor does not have a float for each token");
  }
  check(flashmem_conversation_feed(chat.handle.get(), ids.data(), ids.size(),
                                   static_cast<float*>(room.data)));
}

// The encoder's inputs, in its order.
void encode(const Chat& chat, ffi::PackedArgs arguments) {
  std::vector<flashmem_buffer> buffers;
  std::vector<const uint64_t*> shapes;
  for (int i = 0; i < arguments.size(); ++i) {
    const auto* tensor = arguments[i].cast<DLTensor*>();
    buffers.push_back(host_buffer(tensor));
    shapes.push_back(reinterpret_cast<const uint64_t*>(tensor->shape));
  }
  flashmem_run_options inputs{};
  inputs.struct_size = sizeof inputs;
  inputs.inputs = buffers.data();
  inputs.input_count = buffers.size();
  inputs.input_shapes = shapes.data();
  check(flashmem_conversation_encode(chat.handle.get(), &inputs));
}

ffi::Bytes describe(const flashmem_conversation_info& info) {
  return json::object({{"length", info.length},
                       {"turns", info.turns},
                       {"dropped_turns", info.dropped_turns},
                       {"prompt_tokens", info.prompt_tokens},
                       {"prompt_ms", info.prompt_ms},
                       {"new_tokens", info.new_tokens},
                       {"decode_tokens", info.decode_tokens},
                       {"decode_ms", info.decode_ms},
                       {"end", info.end}})
      .text;
}

ffi::Bytes describe(const flashmem_text_info& info) {
  const auto list = [](const int32_t* ids, size_t count) {
    return json::array(count, [&](size_t i) { return ids[i]; });
  };
  return json::object({{"vocabulary", info.vocabulary},
                       {"max_length", info.max_length},
                       {"has_template", info.has_template},
                       {"has_encoder", info.has_encoder},
                       {"stop_tokens", list(info.stop_tokens, info.stop_token_count)},
                       {"start_tokens", list(info.start_tokens, info.start_token_count)}})
      .text;
}

class ConversationModule final : public ffi::ModuleObj {
 public:
  explicit ConversationModule(Chat chat) : chat_(std::make_shared<Chat>(std::move(chat))) {}
  const char* kind() const final { return "flashmem.Conversation"; }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    using ffi::Function;
    const auto chat = chat_;
    if (name == "next_token") return Function::FromTyped([chat] { return chat->next().token; });
    if (name == "next_piece") {  // None at the end.
      return Function::FromTyped([chat]() -> ffi::Any {
        const flashmem_step step = chat->next();
        if (step.token < 0 && step.text_bytes == 0) return {};
        return ffi::Bytes(step.text, step.text_bytes);
      });
    }
    if (name == "begin" || name == "encode") {
      const auto call = name == "begin" ? begin : encode;
      return Function::FromPacked(
          [chat, call](ffi::PackedArgs arguments, ffi::Any*) { call(*chat, arguments); });
    }
    if (name == "feed") {
      return Function::FromTyped(
          [chat](const ffi::Bytes& ids, DLTensor* logits) { feed(*chat, ids, logits); });
    }
    if (name == "rewind") {
      return Function::FromTyped([chat](int64_t length) {
        check(flashmem_conversation_rewind(chat->handle.get(), length));
      });
    }
    if (name == "save" || name == "restore") {
      const auto call = name == "save" ? flashmem_conversation_save : flashmem_conversation_restore;
      return Function::FromTyped([chat, call](const ffi::Bytes& path) {
        check(call(chat->handle.get(), std::string(path).c_str()));
      });
    }
    if (name == "tokens") {
      return Function::FromTyped([chat] {
        return whole<int32_t>(0, [&](int32_t* to, size_t capacity, size_t* count) {
          return flashmem_conversation_get_tokens(chat->handle.get(), to, capacity, count);
        });
      });
    }
    if (name == "info") {
      return Function::FromTyped([chat] {
        return describe(
            get<flashmem_conversation_info>(flashmem_conversation_get_info, chat->handle.get()));
      });
    }
    if (name == "cancel") {
      return Function::FromTyped([chat] { flashmem_conversation_cancel(chat->handle.get()); });
    }
    if (name == "close") {
      return Function::FromTyped([chat] { flashmem_conversation_close(chat->handle.get()); });
    }
    return std::nullopt;
  }

 private:
  std::shared_ptr<Chat> chat_;
};

// The system prompt or None, and then each value's name, flashmem_value_type and content.
ffi::Module create_conversation(const std::shared_ptr<Text>& text, ffi::PackedArgs arguments) {
  std::deque<std::string> strings;
  const auto keep = [&](int i) {
    return strings.emplace_back(arguments[i].cast<ffi::Bytes>()).c_str();
  };
  std::vector<flashmem_template_value> values;
  for (int i = 1; i + 2 < arguments.size(); i += 3) {
    flashmem_template_value value{keep(i), arguments[i + 1].cast<uint32_t>(), 0, 0, nullptr};
    if (value.type == FLASHMEM_VALUE_TEXT) {
      value.text = keep(i + 2);
    } else if (value.type == FLASHMEM_VALUE_REAL) {
      value.real = arguments[i + 2].cast<double>();
    } else {
      value.integer = arguments[i + 2].cast<int64_t>();
    }
    values.push_back(value);
  }
  const flashmem_conversation_options options{sizeof options,
                                              arguments[0] == nullptr ? nullptr : keep(0),
                                              values.data(),
                                              values.size(),
                                              0,
                                              nullptr,
                                              check_signals};
  flashmem_conversation* created = nullptr;
  check(flashmem_conversation_create(text->handle.get(), &options, &created));
  return ffi::Module(
      ffi::make_object<ConversationModule>(Chat{text, {created, flashmem_conversation_release}}));
}

class TextModule final : public ffi::ModuleObj {
 public:
  explicit TextModule(Text text) : text_(std::make_shared<Text>(std::move(text))) {}
  const char* kind() const final { return "flashmem.Text"; }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    using ffi::Function;
    const auto text = text_;
    if (name == "conversation") {
      return Function::FromPacked([text](ffi::PackedArgs arguments, ffi::Any* result) {
        *result = create_conversation(text, arguments);
      });
    }
    if (name == "info") {
      return Function::FromTyped([text] {
        return describe(get<flashmem_text_info>(flashmem_text_get_info, text->handle.get()));
      });
    }
    if (name == "encode") {
      return Function::FromTyped([text](const ffi::Bytes& utf8) {
        return whole<int32_t>(utf8.size() + 4, [&](int32_t* to, size_t capacity, size_t* count) {
          return flashmem_text_encode(text->handle.get(), utf8.data(), utf8.size(), to, capacity,
                                      count);
        });
      });
    }
    if (name == "decode") {
      return Function::FromTyped([text](const ffi::Bytes& bytes, int skip_special) {
        const Ids ids = ids_of(bytes);
        return whole<char>(8 * ids.size(), [&](char* to, size_t capacity, size_t* size_bytes) {
          return flashmem_text_decode(text->handle.get(), ids.data(), ids.size(), skip_special, to,
                                      capacity, size_bytes);
        });
      });
    }
    return std::nullopt;
  }

 private:
  std::shared_ptr<Text> text_;
};

}  // namespace

ffi::Module open_text(const std::shared_ptr<flashmem_model>& model) {
  flashmem_text* opened = nullptr;
  check(flashmem_text_open(model.get(), &opened));
  return ffi::Module(ffi::make_object<TextModule>(Text{model, {opened, flashmem_text_release}}));
}

}  // namespace flashmem
