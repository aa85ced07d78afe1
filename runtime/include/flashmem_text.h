/* FlashMem's text library: conversations with a language model that flashmem.h has loaded.
 *
 * Every function may be called from any thread. Calls on one conversation take turns, but `cancel`,
 * `close` and `get_info` do not wait for one. `release` must be the last call on a handle. A model
 * may be closed at any time, and must be released after its text and its conversations.
 *
 * Text is UTF-8. Structs follow the `struct_size` rule of flashmem.h. A call that fails leaves the
 * conversation's tokens as they were.
 */
#ifndef FLASHMEM_TEXT_H_
#define FLASHMEM_TEXT_H_

#include "flashmem.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct flashmem_text flashmem_text;
typedef struct flashmem_conversation flashmem_conversation;

/* The cause and remedy of this thread's latest failure in this library. Valid until its next. */
FLASHMEM_API const char* flashmem_text_last_error(void);

/* ---- A model's tokenizer and chat template ---- */

typedef struct flashmem_text_info {
  size_t struct_size;
  uint64_t vocabulary;
  uint64_t max_length;
  uint32_t has_tokenizer; /* Without one, only token ids can be fed and generated. */
  uint32_t has_template;  /* Without one, there is no `reply`. */
  /* These two live as long as the text. */
  const int32_t* stop_tokens;
  size_t stop_token_count;
  const int32_t* start_tokens; /* What the model expects before a text that has no template. */
  size_t start_token_count;
  uint64_t has_encoder; /* Then a conversation begins with `encode`, or with `reply`. */
} flashmem_text_info;

/* Reads the package's tables, which count in the budget. Open one for each model. */
FLASHMEM_API flashmem_status flashmem_text_open(flashmem_model* model, flashmem_text** text);
/* The tables stay until the text's conversations are closed too. */
FLASHMEM_API void flashmem_text_release(flashmem_text* text);
FLASHMEM_API flashmem_status flashmem_text_get_info(const flashmem_text* text,
                                                    flashmem_text_info* info);

/* These two write as much as fits `capacity`, and report the whole size, which may be more. */

/* Adds no special token, and finds none in the text. */
FLASHMEM_API flashmem_status flashmem_text_encode(flashmem_text* text, const char* utf8,
                                                  size_t size_bytes, int32_t* ids, size_t capacity,
                                                  size_t* count);
/* Writes no final zero. */
FLASHMEM_API flashmem_status flashmem_text_decode(flashmem_text* text, const int32_t* ids,
                                                  size_t count, int skip_special, char* utf8,
                                                  size_t capacity, size_t* size_bytes);

/* ---- Conversations ---- */

typedef enum flashmem_value_type {
  FLASHMEM_VALUE_NONE = 0,
  FLASHMEM_VALUE_BOOLEAN = 1, /* In `integer`. */
  FLASHMEM_VALUE_INTEGER = 2,
  FLASHMEM_VALUE_REAL = 3,
  FLASHMEM_VALUE_TEXT = 4
} flashmem_value_type;

/* One of a chat template's own values, such as enable_thinking. */
typedef struct flashmem_template_value {
  const char* name;
  uint32_t type;
  int64_t integer;
  double real;
  const char* text;
} flashmem_template_value;

typedef struct flashmem_conversation_options {
  size_t struct_size;
  const char* system; /* NULL leaves it to the template. Copied, as are the values. */
  const flashmem_template_value* values;
  size_t value_count;
  int64_t priority; /* Of its runs. */
  void* user;
  /* Called on the calling thread about every 50 ms of a long call. Non-zero is a `cancel`. It must
   * make no call on the conversation but `cancel` and `get_info`. */
  int (*interrupted)(void* user);
} flashmem_conversation_options;

/* Why a generation ended. */
typedef enum flashmem_end {
  FLASHMEM_END_NONE = 0, /* It has not, or there has been none. */
  FLASHMEM_END_STOP = 1, /* The model chose a stop token, which is neither given nor kept. */
  FLASHMEM_END_MAX_TOKENS = 2,
  FLASHMEM_END_FULL = 3,     /* The cache is full, and there is no older turn to drop. */
  FLASHMEM_END_CANCELLED = 4 /* By `cancel`, a failure, or a call that changed the conversation. */
} flashmem_end;

typedef struct flashmem_conversation_info {
  size_t struct_size;
  uint64_t length;        /* In tokens. */
  uint64_t turns;         /* A turn is a user's message and its reply. */
  uint64_t dropped_turns; /* To make room, since the conversation was made. */
  /* The rest describes the latest feed or generation. */
  uint64_t prompt_tokens; /* Those that went through the model before the first new one. */
  double prompt_ms;       /* Up to the first new token. */
  uint64_t new_tokens;
  uint64_t decode_tokens; /* The choices after the first, which may end with a stop token. */
  double decode_ms;
  uint64_t end;
} flashmem_conversation_info;

/* Makes an empty conversation, whose cache counts in the budget. `options` may be NULL. */
FLASHMEM_API flashmem_status
flashmem_conversation_create(flashmem_text* text, const flashmem_conversation_options* options,
                             flashmem_conversation** conversation);
/* Cancels a call in progress, waits for it, and gives the conversation's room back. */
FLASHMEM_API void flashmem_conversation_close(flashmem_conversation* conversation);
/* Closes the conversation, and frees the handle. */
FLASHMEM_API void flashmem_conversation_release(flashmem_conversation* conversation);
FLASHMEM_API flashmem_status flashmem_conversation_get_info(flashmem_conversation* conversation,
                                                            flashmem_conversation_info* info);
/* Writes as many of its token ids as fit, and reports how many there are. */
FLASHMEM_API flashmem_status flashmem_conversation_get_tokens(flashmem_conversation* conversation,
                                                              int32_t* ids, size_t capacity,
                                                              size_t* count);

/* Runs the model's encoder, keeps what the decoder needs of it, and forgets all tokens. Of `inputs`
 * only `inputs`, `input_count` and `input_shapes` are used, as for the package's entry "encode".
 * If it fails for another cause than their sizes, what was encoded before is lost. */
FLASHMEM_API flashmem_status flashmem_conversation_encode(flashmem_conversation* conversation,
                                                          const flashmem_run_options* inputs);
/* Adds any number of tokens. `logits` is NULL, or room for `vocabulary` floats, which get the last
 * token's logits. */
FLASHMEM_API flashmem_status flashmem_conversation_feed(flashmem_conversation* conversation,
                                                        const int32_t* ids, size_t count,
                                                        float* logits);
/* Goes back to when the conversation had `length` tokens. */
FLASHMEM_API flashmem_status flashmem_conversation_rewind(flashmem_conversation* conversation,
                                                          uint64_t length);
/* Writes the turns, the tokens and the cache. The file is replaced whole or not at all. */
FLASHMEM_API flashmem_status flashmem_conversation_save(flashmem_conversation* conversation,
                                                        const char* path);
/* Replaces the conversation, with its system prompt and values. A file that is damaged, or is of
 * another package, gives FLASHMEM_BAD_PACKAGE. */
FLASHMEM_API flashmem_status flashmem_conversation_restore(flashmem_conversation* conversation,
                                                           const char* path);

/* ---- Generating ----
 *
 * `reply` or `generate` begins a generation and runs nothing. Each `next` then takes one step. A
 * generation may be left at any step: `feed`, `rewind`, `restore` and a new one end it.
 */

/* Zeroed, this takes the likeliest token until a stop token. The settings have the meanings and the
 * order that transformers gives them, and 0 turns each off. */
typedef struct flashmem_generation {
  size_t struct_size;
  double temperature;
  uint64_t top_k;
  double top_p;
  double min_p;
  double repetition_penalty;
  uint64_t max_tokens;
  uint64_t has_seed; /* Else the draws differ from one generation to the next. */
  uint64_t seed;
  /* If not NULL, these replace the model's own stop tokens, even if there are none. Copied. */
  const int32_t* stop_tokens;
  size_t stop_token_count;
} flashmem_generation;

typedef struct flashmem_step {
  size_t struct_size;
  int32_t token; /* -1 once the generation has ended. */
  uint32_t end;
  /* Whole characters, without special tokens and with no final zero. It may be empty, and the step
   * that ends a generation may have some. Valid until the next call that changes the conversation.
   */
  const char* text;
  size_t text_bytes;
} flashmem_step;

/* Fills in the model's own settings, which are what a NULL `generation` means. */
FLASHMEM_API flashmem_status flashmem_text_get_defaults(const flashmem_text* text,
                                                        flashmem_generation* generation);
/* Begins the reply to a user's message. The turn is added by the first `next` that succeeds.
 * A model with an encoder has no turns: this encodes the message at once, and is then `generate`.
 */
FLASHMEM_API flashmem_status flashmem_conversation_reply(flashmem_conversation* conversation,
                                                         const char* utf8, size_t size_bytes,
                                                         const flashmem_generation* generation);
/* Begins to continue the conversation's tokens as they are. After `encode` there may be none, and
 * the model's own opening tokens then come first. */
FLASHMEM_API flashmem_status flashmem_conversation_generate(flashmem_conversation* conversation,
                                                            const flashmem_generation* generation);
/* Chooses a token and adds it. It allocates nothing, unless it has to drop turns. A cancelled
 * generation ends with FLASHMEM_OK and FLASHMEM_END_CANCELLED. */
FLASHMEM_API flashmem_status flashmem_conversation_next(flashmem_conversation* conversation,
                                                        flashmem_step* step);
/* Ends the generation that has begun, or makes a `feed` in progress fail with FLASHMEM_CANCELLED.
 * It does not wait, and has no effect on later ones. */
FLASHMEM_API void flashmem_conversation_cancel(flashmem_conversation* conversation);

#ifdef __cplusplus
}
#endif

#endif /* FLASHMEM_TEXT_H_ */
