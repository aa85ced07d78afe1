// A transcript, the cache that follows it, and the generation in progress.
#pragma once

#include "flashmem_text.h"
#include "sampler.h"
#include "transcript.h"

namespace flashmem::text {

// For one thread at a time. Others may set the interruption, which must outlive it.
class Conversation {
 public:
  Conversation(std::shared_ptr<const Language> language,
               const flashmem_conversation_options& options, Interruption& interruption);

  const Ids& ids() const { return transcript_.ids; }
  flashmem_conversation_info info() const;

  void encode(const flashmem_run_options& inputs);
  void feed(const int32_t* ids, size_t count, float* logits);
  void rewind(uint64_t length);
  void save(const char* path);
  void restore(const char* path);

  // A null `generation` is the model's own.
  void reply(std::string_view user, const flashmem_generation* generation);
  void generate(const flashmem_generation* generation);
  flashmem_step next();

 private:
  void take_settings(const flashmem_conversation_options& options);
  flashmem_generation verified(const flashmem_generation* generation) const;
  void begin(const flashmem_generation& generation, bool is_reply);
  void encode_text(std::string_view text);
  size_t run_opening();
  flashmem_step step();
  flashmem_step end(flashmem_end reason);

  const std::shared_ptr<const Language> language_;
  Interruption& interruption_;
  const Charge charge_;
  Cache cache_;
  Sampler sampler_;
  Transcript transcript_;
  std::optional<Detokenizer> detokenizer_;
  flashmem_conversation_info info_{};

  // The generation.
  bool is_generating_ = false;
  bool is_reply_ = false;
  bool has_prompt_ = false;  // The next step starts from `prompt_`, and accepts it.
  Prompt prompt_;
  uint64_t max_tokens_ = 0;
  Ids stop_tokens_;
};

flashmem_generation default_generation(const Layout& layout);

}  // namespace flashmem::text
