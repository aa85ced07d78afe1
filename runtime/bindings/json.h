// The C API's structs as JSON, which is how structured results cross an RPC session.
#pragma once

#include <array>
#include <cstdio>
#include <string>
#include <type_traits>

#include "flashmem.h"

namespace flashmem::json {

// Text that is JSON already.
struct Value {
  std::string text;
};

inline Value encode(Value value) { return value; }

inline Value encode(const char* text) {
  std::string out = "\"";
  for (; *text; ++text) {
    if (*text == '"' || *text == '\\' || static_cast<unsigned char>(*text) < 0x20) {
      std::array<char, 8> escape{};
      std::snprintf(escape.data(), escape.size(), "\\u%04x", static_cast<unsigned char>(*text));
      out += escape.data();
    } else {
      out += *text;
    }
  }
  return {out + '"'};
}

template <typename T, typename = std::enable_if_t<std::is_integral_v<T>>>
Value encode(T number) {
  return {std::to_string(number)};
}

// Without a decimal point, which a locale could turn into a comma.
inline Value encode(double number) {
  return {std::to_string(static_cast<int64_t>(number * 1e6)) + "e-6"};
}

template <typename Item>
Value array(size_t count, Item item) {
  std::string out = "[";
  for (size_t i = 0; i < count; ++i) out += (i == 0 ? "" : ",") + encode(item(i)).text;
  return {out + ']'};
}

struct Field {
  template <typename T>
  Field(const char* name, const T& value) : text(encode(name).text + ':' + encode(value).text) {}
  std::string text;
};

inline Value object(std::initializer_list<Field> fields) {
  std::string out = "{";
  for (const Field& field : fields) out += (out.size() == 1 ? "" : ",") + field.text;
  return {out + '}'};
}

#define FLASHMEM_FIELD(name) Field(#name, from.name)

inline Value describe(const flashmem_device_info& from) {
  return object({FLASHMEM_FIELD(index), FLASHMEM_FIELD(name), FLASHMEM_FIELD(platform),
                 FLASHMEM_FIELD(type), FLASHMEM_FIELD(driver), FLASHMEM_FIELD(compute_units),
                 FLASHMEM_FIELD(memory_bytes), FLASHMEM_FIELD(max_allocation_bytes),
                 FLASHMEM_FIELD(local_bytes), FLASHMEM_FIELD(max_group_size),
                 FLASHMEM_FIELD(max_image_width), FLASHMEM_FIELD(max_image_height),
                 FLASHMEM_FIELD(has_fp16), FLASHMEM_FIELD(shares_host_memory),
                 FLASHMEM_FIELD(image_pitch_texels), FLASHMEM_FIELD(api), FLASHMEM_FIELD(version),
                 FLASHMEM_FIELD(max_view_texels)});
}

inline Value describe(const flashmem_engine_stats& from) {
  return object({FLASHMEM_FIELD(budget_bytes), FLASHMEM_FIELD(used_bytes),
                 FLASHMEM_FIELD(peak_bytes), FLASHMEM_FIELD(bytes_read), FLASHMEM_FIELD(models),
                 FLASHMEM_FIELD(queued), FLASHMEM_FIELD(runs), FLASHMEM_FIELD(preemptions),
                 FLASHMEM_FIELD(memory_waits), FLASHMEM_FIELD(state_waits),
                 FLASHMEM_FIELD(context_ms), FLASHMEM_FIELD(bytes_mapped),
                 FLASHMEM_FIELD(expert_hits), FLASHMEM_FIELD(expert_misses), FLASHMEM_FIELD(api),
                 FLASHMEM_FIELD(api_reason)});
}

inline Value describe(const flashmem_model_stats& from) {
  return object({FLASHMEM_FIELD(peak_bytes), FLASHMEM_FIELD(kept_bytes), FLASHMEM_FIELD(runs),
                 FLASHMEM_FIELD(kernels_compiled), FLASHMEM_FIELD(load_ms),
                 FLASHMEM_FIELD(bytes_read), FLASHMEM_FIELD(expert_hits),
                 FLASHMEM_FIELD(expert_misses), FLASHMEM_FIELD(cached_bytes),
                 FLASHMEM_FIELD(last_run_ms), FLASHMEM_FIELD(stall_ms), FLASHMEM_FIELD(wait_ms),
                 FLASHMEM_FIELD(wait_reason), FLASHMEM_FIELD(read_route),
                 FLASHMEM_FIELD(slot_route), FLASHMEM_FIELD(preemptions)});
}

inline Value shape_of(const flashmem_tensor_info& from) {
  return array(from.rank, [&](size_t axis) { return from.shape[axis]; });
}

inline Value describe(const flashmem_tensor_info* tensors, const flashmem_tensor_info* least,
                      size_t count) {
  return array(count, [&](size_t i) {
    const flashmem_tensor_info& from = tensors[i];
    return object({FLASHMEM_FIELD(name), FLASHMEM_FIELD(dtype), Field("shape", shape_of(from)),
                   Field("min_shape", shape_of(least[i]))});
  });
}

inline Value describe(const flashmem_entry_info& from) {
  return object({FLASHMEM_FIELD(name),
                 Field("inputs", describe(from.inputs, from.min_inputs, from.input_count)),
                 Field("outputs", describe(from.outputs, from.min_outputs, from.output_count)),
                 FLASHMEM_FIELD(launches), FLASHMEM_FIELD(alias)});
}

inline Value describe(const flashmem_package_info& from, const Value& entries) {
  return object({FLASHMEM_FIELD(target), FLASHMEM_FIELD(weight_bytes),
                 FLASHMEM_FIELD(min_budget_bytes), FLASHMEM_FIELD(resident_budget_bytes),
                 FLASHMEM_FIELD(expert_pages), FLASHMEM_FIELD(arena_bytes),
                 FLASHMEM_FIELD(state_bytes), FLASHMEM_FIELD(page_bytes), FLASHMEM_FIELD(kernels),
                 FLASHMEM_FIELD(pages), FLASHMEM_FIELD(apis), Field("entries", entries)});
}

inline Value describe(const flashmem_span& from) {
  return object({FLASHMEM_FIELD(kind), FLASHMEM_FIELD(lane), FLASHMEM_FIELD(index),
                 FLASHMEM_FIELD(size_bytes), FLASHMEM_FIELD(start_ns), FLASHMEM_FIELD(end_ns)});
}

#undef FLASHMEM_FIELD

}  // namespace flashmem::json
