// The runtime's division of a budget as a tvm-ffi module, so that the planner predicts exactly what
// a run does. It is only ever called in this process. Lists come as bytes of uint32.
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <memory>

#include "base/error.h"
#include "json.h"
#include "memory/allotment.h"
#include "package/header.h"
#include "refuse.h"

namespace flashmem {
namespace {

namespace ffi = tvm::ffi;

constexpr const char* kName = "the planner's program";

template <typename Body>
auto with_ffi_errors(Body body) {
  try {
    return body();
  } catch (const Error& error) {
    refuse(error.what());
  }
}

std::vector<uint32_t> as_list(const ffi::Bytes& bytes) {
  std::vector<uint32_t> list(bytes.size() / sizeof(uint32_t));
  std::copy_n(bytes.data(), list.size() * sizeof(uint32_t), reinterpret_cast<char*>(list.data()));
  return list;
}

Program decode_sketch(const ffi::Bytes& bytes) {
  Program program = decode({bytes.data(), bytes.size()}, kLatestVersion, kName);
  verify_paging(program, kName);
  return program;
}

// Immutable. Results are JSON.
class Allotter {
 public:
  explicit Allotter(const ffi::Bytes& program)
      : program_(decode_sketch(program)), needs_(program_, Footprint::stated(program_)) {}

  ffi::Bytes needs() const {
    const auto by_class = [&](uint64_t ClassNeeds::*field) {
      return json::array(needs_.classes.size(), [&](size_t i) { return needs_.classes[i].*field; });
    };
    const auto page_bytes = [&](size_t i) {
      return i < program_.first_chosen() ? needs_.kept_bytes[i]
                                         : program_.pages[i].size_bytes + kSlotRecordBytes;
    };
    return json::object({{"staging_bytes", needs_.staging_bytes},
                         {"min_room_bytes", needs_.min_stream_bytes()},
                         {"page_bytes", json::array(program_.pages.size(), page_bytes)},
                         {"min_slots", by_class(&ClassNeeds::min_slots)},
                         {"slot_bytes", by_class(&ClassNeeds::slot_bytes)},
                         {"class_bytes", by_class(&ClassNeeds::page_bytes)}})
        .text;
  }

  ffi::Bytes spend(const Plan& plan, int64_t room_bytes, uint64_t readers) const {
    verify_plan(program_, plan, kName);
    const auto least_bytes = static_cast<int64_t>(needs_.min_stream_bytes());
    const auto room = static_cast<uint64_t>(std::max(room_bytes, least_bytes));
    Allotment allotment(program_, needs_, plan);
    allotment.plan_streaming(room, readers);
    allotment.plan_keeping(room, [](uint32_t) { return false; });
    allotment.plan_caching(room);
    return describe(allotment);
  }

  ffi::Bytes assign(uint64_t staging_chunks, const std::vector<uint32_t>& slots,
                    const std::vector<uint32_t>& kept) const {
    const auto is_page = [&](uint32_t page) { return page < program_.first_chosen(); };
    if (slots.size() != needs_.classes.size() || !std::all_of(kept.begin(), kept.end(), is_page)) {
      fail(FLASHMEM_INVALID_ARGUMENT,
           "the slots or the kept pages are not this package's; make the plan again");
    }
    Allotment allotment(program_, needs_, program_.plan);
    allotment.assign(staging_chunks, slots, kept);
    return describe(allotment);
  }

 private:
  ffi::Bytes describe(const Allotment& allotment) const {
    std::vector<uint32_t> kept;
    for (uint32_t page = 0; page < program_.first_chosen(); ++page) {
      if (allotment.keeps(page)) kept.push_back(page);
    }
    const auto slots = [&](size_t i) { return allotment.chosen_slots(i); };
    const auto cached = [&](size_t i) { return allotment.cache_slots(i); };
    return json::object({{"staging_chunks", allotment.staging_chunks()},
                         {"cache_slots", json::array(needs_.classes.size(), cached)},
                         {"slots", json::array(needs_.classes.size(), slots)},
                         {"kept", json::array(kept.size(), [&](size_t i) { return kept[i]; })},
                         {"size_bytes", allotment.total_bytes()}})
        .text;
  }

  const Program program_;
  const Needs needs_;
};

class AllotterModule final : public ffi::ModuleObj {
 public:
  explicit AllotterModule(const ffi::Bytes& program)
      : allotter_(with_ffi_errors([&] { return std::make_shared<Allotter>(program); })) {}
  const char* kind() const final { return "flashmem.Allotter"; }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    using ffi::Bytes;
    using ffi::Function;
    const auto allotter = allotter_;
    if (name == "needs") return Function::FromTyped([allotter] { return allotter->needs(); });
    if (name == "spend") {
      return Function::FromTyped([allotter](int64_t lookahead_bytes, const Bytes& keep_order,
                                            bool planned, const Bytes& stream_order,
                                            int64_t room_bytes, int64_t readers) {
        const Plan plan{static_cast<uint64_t>(lookahead_bytes), as_list(keep_order), planned,
                        as_list(stream_order)};
        return with_ffi_errors([&] { return allotter->spend(plan, room_bytes, readers); });
      });
    }
    if (name == "assign") {
      return Function::FromTyped([allotter](int64_t chunks, const Bytes& slots, const Bytes& kept) {
        return with_ffi_errors(
            [&] { return allotter->assign(chunks, as_list(slots), as_list(kept)); });
      });
    }
    return std::nullopt;
  }

 private:
  std::shared_ptr<const Allotter> allotter_;
};

ffi::Module create_allotter(const ffi::Bytes& program) {
  return ffi::Module(ffi::make_object<AllotterModule>(program));
}

}  // namespace
}  // namespace flashmem

TVM_FFI_DLL_EXPORT_TYPED_FUNC(create_allotter, flashmem::create_allotter)
