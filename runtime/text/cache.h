// A conversation's state on the device, and the runs that bring it to a given text.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "language.h"

namespace flashmem::text {

using Ids = std::vector<int32_t>;

// Why a call should stop early.
struct Interruption {
  // Asks the caller too. It may be slow, so a step that is one short run does not call it.
  bool poll() {
    if (!is_set() && interrupted && interrupted(user) != 0) cancelled = true;
    return is_set();
  }
  bool is_set() const { return cancelled || closed; }

  int (*interrupted)(void* user);
  void* user;
  std::atomic<bool> cancelled{false};
  std::atomic<bool> closed{false};
};

// What `decode` and `select` are asked, and their answer; see docs/text-format.md.
struct Selection {
  std::array<float, 2> sampling{1, 1};
  std::vector<uint32_t> seen;
  std::vector<int32_t> candidates;
};

// For one thread at a time.
class Cache {
 public:
  // How far the state has got. It holds nothing after any failure that may have spoiled it.
  struct Progress {
    size_t length;
    bool has_logits;
    bool is_switched;  // Rotated for a text longer than the layout's `switch_length`.
    bool is_encoded;   // It holds what an encoder left.
  };

  Cache(const Language& language, int64_t priority, Interruption& interruption);

  Progress progress() const { return {ids_.size(), has_logits_, is_switched_, is_encoded_}; }

  // Runs the encoder on the inputs of `given`, and forgets all tokens. Inputs of the wrong size or
  // shape change nothing, and any other failure leaves nothing encoded.
  void encode(const flashmem_run_options& given);
  // Throws if the model has an encoder that has not run.
  void require_encoded() const;
  // Forgets all that does not begin `text`, and more where the state cannot be cut there.
  void keep_start_of(const Ids& text);
  // Leaves the logits of `text`, which is not empty, in the state. With `selects`, it also fills
  // the selection's candidates. Returns how many tokens it ran.
  size_t advance(const Ids& text, Selection& selection, bool selects);

  void read(const Span& span, uint64_t offset, void* to, uint64_t size_bytes);
  void read_logits(float* to);
  // Leaves the cache empty, until `adopt` says what the writes amount to.
  void write(const Span& span, uint64_t offset, const void* from, uint64_t size_bytes);
  void adopt(const Ids& text, Progress progress);

 private:
  void cut(size_t length);
  flashmem_run_options options_for(size_t entry, bool is_interruptible) const;
  void run(const DecoderEntry& entry, const Ids& text, size_t count, Selection& selection);

  const Language& language_;
  int64_t priority_;
  Interruption& interruption_;
  std::unique_ptr<flashmem_state, void (*)(flashmem_state*)> state_;
  Ids ids_;
  bool has_logits_ = false;
  bool is_switched_ = false;
  bool is_encoded_ = false;
};

}  // namespace flashmem::text
