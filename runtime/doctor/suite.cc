#include "suite.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <sstream>

#include "report.h"

namespace doctor {
namespace {

constexpr uint64_t kBlockBytes = 16 << 10;

struct Trailer {
  uint64_t blocks_bytes, index_bytes;
  char magic[8];
};

[[noreturn]] void fail_damaged() {
  throw Failure(
      "this program has no checks, or they are damaged; copy bin/flashmem-doctor again from a "
      "folder that `flashmem export` wrote, and do not strip it");
}

std::string attachment(flashmem_model* model, size_t number) {
  const auto info = got<flashmem_attachment_info>(flashmem_package_get_attachment,
                                                  flashmem_model_package(model), number);
  std::string bytes(info.size_bytes, '\0');
  check(flashmem_model_read_attachment(model, number, bytes.data(), bytes.size()));
  return bytes;
}

template <typename T>
T element(const std::string& bytes, size_t number) {
  T value;
  std::memcpy(&value, &bytes.at(number * sizeof value + sizeof value - 1) + 1 - sizeof value,
              sizeof value);
  return value;
}

// An output is int32, float32 or a finite float16.
double value_of(const std::string& dtype, const std::string& bytes, size_t number) {
  if (dtype == "int32") return element<int32_t>(bytes, number);
  if (dtype == "float32") return element<float>(bytes, number);
  const int half = element<uint16_t>(bytes, number), power = half >> 10 & 31;
  const double size = std::ldexp((half & 1023) + (power ? 1024 : 0), std::max(power, 1) - 25);
  return half >> 15 ? -size : size;
}

// Returns how many values it has compared.
size_t compare(const flashmem_tensor_info& output, const std::string& found,
               const std::string& expected, size_t first, double tolerance) {
  const std::string dtype = output.dtype;
  const size_t count = found.size() / (dtype == "float16" ? 2 : 4);
  double largest = 0;
  for (size_t i = 0; i < count; ++i) {
    largest = std::fmax(largest, std::abs(element<double>(expected, first + i)));
  }
  for (size_t i = 0; i < count; ++i) {
    const double right = element<double>(expected, first + i), value = value_of(dtype, found, i);
    if (std::isnan(right) ||
        std::abs(value - right) <= (dtype == "int32" ? 0 : tolerance * largest))
      continue;
    throw Failure(
        format("wrong answer: %s[%zu] is %g and should be %g", output.name, i, value, right));
  }
  return count;
}

}  // namespace

Suite::Suite(const std::string& path) {
  std::ostringstream whole;
  whole << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string bytes = whole.str();
  if (bytes.size() < sizeof(Trailer)) fail_damaged();
  const uint64_t end = bytes.size() - sizeof(Trailer);
  const auto trailer = element<Trailer>(bytes.substr(end), 0);
  if (std::memcmp(trailer.magic, "FMCHECK1", sizeof trailer.magic) != 0 ||
      trailer.index_bytes > end || trailer.blocks_bytes > end - trailer.index_bytes) {
    fail_damaged();
  }
  blocks_ = bytes.substr(end - trailer.index_bytes - trailer.blocks_bytes, trailer.blocks_bytes);
  std::istringstream index(bytes.substr(end - trailer.index_bytes, trailer.index_bytes));
  std::getline(index, about_);
  for (Check each; index >> each.name >> each.kernels >> each.needs >> each.tolerance >>
                   each.size_bytes >> each.runs;) {
    checks_.push_back(each);
  }
  if (!index.eof() || checks_.empty()) fail_damaged();
}

void Suite::write_package(const Check& check, std::ostream& to) const {
  std::istringstream runs(check.runs);
  uint64_t left = check.size_bytes, number = 0, count = 0;
  for (char mark = 0; runs >> number >> mark >> count; runs >> mark) {
    if (number >= blocks_.size() / kBlockBytes) fail_damaged();
    for (; count != 0 && left != 0; --count) {
      const uint64_t size_bytes = std::min(left, kBlockBytes);
      to.write(&blocks_[number * kBlockBytes], static_cast<std::streamsize>(size_bytes));
      left -= size_bytes;
    }
  }
}

void run_check(flashmem_model* model, const Check& own) {
  const auto entry =
      got<flashmem_entry_info>(flashmem_package_get_entry, flashmem_model_package(model), 0);
  std::string given = attachment(model, 0);
  std::vector<flashmem_buffer> inputs, outputs;
  for (size_t i = 0, at = 0; i < entry.input_count; at += entry.inputs[i++].size_bytes) {
    inputs.push_back({&given.at(at), entry.inputs[i].size_bytes});
  }
  std::vector<std::string> found(entry.output_count);
  for (size_t i = 0; i < found.size(); ++i) {
    found[i].resize(entry.outputs[i].size_bytes);
    outputs.push_back({found[i].data(), found[i].size()});
  }
  auto run = run_with(inputs, outputs);
  check(flashmem_run(model, &run));
  const std::string expected = attachment(model, 1);
  for (size_t i = 0, first = 0; i < found.size(); ++i) {
    first += compare(entry.outputs[i], found[i], expected, first, own.tolerance);
  }
}

}  // namespace doctor
