#include "template_value.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "error.h"
#include "utf8.h"

namespace flashmem::text::jinja {
namespace {

constexpr uint8_t kNamespaceDepth = 16;
constexpr uint8_t kMostNesting = 32;
constexpr size_t kBytesPerStep = 64;

}  // namespace

void spend(uint64_t steps) {
  if (steps > meter.steps_left) {
    fail(FLASHMEM_UNSUPPORTED,
         "the chat template takes too long on this conversation (line %u); shorten it", meter.line);
  }
  meter.steps_left -= steps;
}

void hold(size_t size_bytes) {
  if (size_bytes > meter.max_bytes - meter.held_bytes) {
    fail(FLASHMEM_OUT_OF_MEMORY,
         "the chat template needs more than its %zu bytes for this conversation (line %u); shorten "
         "the text",
         meter.max_bytes, meter.line);
  }
  spend(1 + size_bytes / kBytesPerStep);
  meter.held_bytes += size_bytes;
}

void fault(const char* what) {
  fail(FLASHMEM_INVALID_ARGUMENT,
       "the chat template fails on line %u, where %s; check the messages and the template's values",
       meter.line, what);
}

void refuse(std::string_view what) {
  fail(FLASHMEM_UNSUPPORTED,
       "the chat template cannot be reproduced: %.*s (line %u); write the prompt's token ids and "
       "use feed and generate",
       static_cast<int>(std::min<size_t>(what.size(), 1000)), what.data(), meter.line);
}

int Characters::compare(const char32_t* a, const char32_t* b, size_t size) {
  const size_t same = std::mismatch(a, a + size, b, eq).first - a;
  spend(1 + same * sizeof *a / kBytesPerStep);
  return same == size ? 0 : lt(a[same], b[same]) ? -1 : 1;
}

const char32_t* Characters::find(const char32_t* text, size_t size, char32_t character) {
  const char32_t* found =
      std::find_if(text, text + size, [&](char32_t other) { return eq(other, character); });
  spend(1 + (found - text) * sizeof *text / kBytesPerStep);
  return found == text + size ? nullptr : found;
}

Text from_utf8(std::string_view bytes, bool given) {
  const auto continues = [](char byte) { return (byte & 0xC0) == 0x80; };
  Text text;
  text.reserve(bytes.size() - std::count_if(bytes.begin(), bytes.end(), continues));
  for (size_t at = 0; at < bytes.size();) {
    const auto point = next_character(bytes, at);
    if (!point) {
      fail(FLASHMEM_INVALID_ARGUMENT, "a text is not UTF-8 at byte %zu; convert it first", at);
    }
    text.push_back(given ? *point | kGiven : *point);
  }
  return text;
}

Bytes to_utf8(TextView text) {
  Bytes bytes;
  bytes.reserve(text.size());
  for (const char32_t character : text) bytes += utf8_of(code(character));
  return bytes;
}

struct Value::Contents {
  Text text;
  Items items;
  bool was_read = false;
};

Value::Value(Kind kind, Items items)
    : kind_(kind), contents_(std::allocate_shared<Contents>(Metered<Contents>())) {
  for (const Value& item : items) depth_ = std::max(depth_, item.depth_);
  if (++depth_ > kMostNesting) refuse("lists that are nested too deeply");
  if (is(Kind::kNamespace)) depth_ = kNamespaceDepth;
  contents_->items = std::move(items);
}

Value::Value(Text text)
    : kind_(Kind::kText), contents_(std::allocate_shared<Contents>(Metered<Contents>())) {
  contents_->text = std::move(text);
}

Value Value::real(double number, bool given) {
  Value value(Kind::kFloat, 0, given);
  std::memcpy(&value.integer_, &number, sizeof number);
  return value;
}

int64_t Value::integer() const {
  if (!is_integer()) fault("an integer is needed");
  return integer_;
}

double Value::number() const {
  if (is_integer()) return static_cast<double>(integer_);
  if (!is(Kind::kFloat)) fault("a number is needed");
  double number;
  std::memcpy(&number, &integer_, sizeof number);
  return number;
}

TextView Value::text() const {
  if (!is(Kind::kText)) fault("a string is needed");
  return contents_->text;
}

const Items& Value::items() const {
  if (!has_items()) fault("a list or a dictionary is needed");
  return contents_->items;
}

bool Value::truth() const {
  if (is_number()) return number() != 0;
  if (is(Kind::kNone)) return false;
  return is(Kind::kGenerator) || kind_ >= Kind::kNamespace || length() > 0;
}

size_t Value::length() const {
  if (is(Kind::kUndefined)) return 0;
  if (is(Kind::kText)) return text().size();
  if (is(Kind::kDict)) return items().size() / 2;
  if (!is_sequence() && !is(Kind::kView)) fault("a value has no length");
  return items().size();
}

Items Value::iterate() const {
  // A generator is computed whole, so what a partial reading would have left is not known.
  if (is(Kind::kGenerator) && std::exchange(contents_->was_read, true)) {
    refuse("a second reading of a filter's result");
  }
  if (kind_ >= Kind::kList && kind_ <= Kind::kGenerator) return items();
  Items result(length());
  for (size_t i = 0; i < result.size(); ++i) {
    result[i] = is(Kind::kText) ? Value(text().substr(i, 1)) : items()[2 * i];
  }
  return result;
}

const Value* Value::find(const Value& key) const {
  if (key.is(Kind::kList) || key.is(Kind::kDict)) fault("a list or a dictionary is used as a key");
  if (key.has_items()) refuse("a key that is not a string or a number");
  const Items& pairs = items();
  for (size_t i = 0; i < pairs.size(); i += 2) {
    if (pairs[i] == key) return &pairs[i + 1];
  }
  return nullptr;
}

void Value::set(const Value& key, const Value& item) const {
  if (item.depth_ >= depth_) refuse("a namespace inside a namespace, or a list nested too deeply");
  if (is(Kind::kNamespace) && key.text().substr(0, 1) == U"_") {
    fault("a name in a namespace starts with an underscore");
  }
  Items& pairs = contents_->items;
  if (const Value* old = find(key)) {
    pairs[old - pairs.data()] = item;
  } else {
    pairs.insert(pairs.end(), {key, item});
  }
}

bool Value::operator==(const Value& other) const {
  spend(1);
  if (is_number() && other.is_number()) return exact() == other.exact();
  if (kind_ != other.kind_) return false;
  if (is(Kind::kText)) return text() == other.text();
  if (is_sequence()) return items() == other.items();
  if (is(Kind::kView)) refuse("a comparison of two views of dictionaries");
  if (!is(Kind::kDict)) return integer_ == other.integer_ && contents_ == other.contents_;
  for (size_t i = 0; i < items().size(); i += 2) {
    const Value* theirs = other.find(items()[i]);
    if (!theirs || !(*theirs == items()[i + 1])) return false;
  }
  return length() == other.length();
}

Value Value::mapping(Kind kind, const Items& pairs) {
  Value result(kind, pairs);  // For the depth.
  result.contents_->items.clear();
  for (size_t i = 0; i < pairs.size(); i += 2) result.set(pairs[i], pairs[i + 1]);
  return result;
}

}  // namespace flashmem::text::jinja
