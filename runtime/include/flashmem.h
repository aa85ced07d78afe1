/* FlashMem's C API: run .fmem packages on OpenCL or Vulkan inside a hard memory budget.
 *
 * Every function may be called from any thread. `close` may race with any other call on the same
 * handle; `release` must be the last call on it. Handles may be released in any order.
 *
 * A driver does not survive `fork`. In a child of a process that has used a device, calls on
 * devices, engines, models and requests fail with FLASHMEM_NO_DEVICE, and `close` and `release` do
 * nothing.
 *
 * A struct that starts with `struct_size` can grow in later releases. Zero it, then set that field
 * to its sizeof. Zero is the default of every option.
 */
#ifndef FLASHMEM_H_
#define FLASHMEM_H_

#include <stddef.h>
#include <stdint.h>

#ifndef FLASHMEM_API
#define FLASHMEM_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct flashmem_engine flashmem_engine;
typedef struct flashmem_model flashmem_model;
typedef struct flashmem_package flashmem_package;
typedef struct flashmem_request flashmem_request;
typedef struct flashmem_state flashmem_state;

typedef enum flashmem_status {
  FLASHMEM_OK = 0,
  FLASHMEM_INVALID_ARGUMENT = 1,
  FLASHMEM_IO_ERROR = 2,
  FLASHMEM_BAD_PACKAGE = 3,
  FLASHMEM_BUDGET_TOO_SMALL = 4,
  FLASHMEM_NO_DEVICE = 5,
  FLASHMEM_UNSUPPORTED = 6, /* The package exceeds a limit of this device. */
  FLASHMEM_DEVICE_ERROR = 7,
  FLASHMEM_OUT_OF_MEMORY = 8,
  FLASHMEM_CANCELLED = 9,
  FLASHMEM_CLOSED = 10
} flashmem_status;

/* The cause and remedy of this thread's latest failure. Valid until its next failure. */
FLASHMEM_API const char* flashmem_last_error(void);

/* ---- Devices ---- */

typedef enum flashmem_device_type {
  FLASHMEM_DEVICE_ANY = 0, /* As an option: the first GPU, else the first device. */
  FLASHMEM_DEVICE_GPU = 1,
  FLASHMEM_DEVICE_CPU = 2,
  FLASHMEM_DEVICE_BY_INDEX = 3
} flashmem_device_type;

typedef enum flashmem_api {
  /* As an option: OpenCL, unless that has no device, or cannot run an empty engine's package. */
  FLASHMEM_API_AUTO = 0,
  FLASHMEM_API_OPENCL = 1,
  FLASHMEM_API_VULKAN = 2
} flashmem_api;

typedef struct flashmem_device_info {
  size_t struct_size;
  char name[128];
  char platform[128];
  char driver[128];
  uint32_t index;
  uint32_t type;          /* GPU, CPU, or ANY for anything else. */
  uint64_t compute_units; /* 0 on Vulkan, which does not say. */
  uint64_t memory_bytes;
  uint64_t max_allocation_bytes;
  uint64_t local_bytes;
  uint64_t max_group_size;
  uint64_t max_image_width; /* 0 without image support. */
  uint64_t max_image_height;
  uint64_t has_fp16;
  uint64_t shares_host_memory;
  uint64_t image_pitch_texels; /* Of an image over a buffer; 0 if the device makes none. */
  uint64_t api;
  char version[128]; /* The device's own. On a phone it may be all that tells two drivers apart. */
  uint64_t max_view_texels; /* Of a texture that is a buffer's content in one row. */
} flashmem_device_info;

/* Each API numbers its own devices. These two list OpenCL's. */
FLASHMEM_API flashmem_status flashmem_device_count(size_t* count);
FLASHMEM_API flashmem_status flashmem_device_get(size_t index, flashmem_device_info* info);
FLASHMEM_API flashmem_status flashmem_api_device_count(flashmem_api api, size_t* count);
FLASHMEM_API flashmem_status flashmem_api_device_get(flashmem_api api, size_t index,
                                                     flashmem_device_info* info);

/* ---- Packages ---- */

typedef enum flashmem_read_mode {
  FLASHMEM_READ_AUTO = 0,     /* Use what the page cache already holds, and add nothing to it. */
  FLASHMEM_READ_BUFFERED = 1, /* Always through the page cache. */
  FLASHMEM_READ_DIRECT = 2    /* Always around it, where the file system allows. */
} flashmem_read_mode;

/* Where a package is: at `memory` if set, else at `path` if set, else in `descriptor`. */
typedef struct flashmem_source {
  size_t struct_size;
  const char* path;   /* With `memory`, only a name for messages. */
  const void* memory; /* Must outlive the model. */
  uint64_t offset;    /* Any offset into the file. */
  uint64_t length;    /* For a file, 0 means the rest of it. */
  int32_t descriptor; /* The caller may close it after the call. */
  uint32_t read_mode;
} flashmem_source;

typedef struct flashmem_package_info {
  size_t struct_size;
  const char* target;
  uint64_t weight_bytes;
  uint64_t min_budget_bytes; /* Exactly the smallest budget of an engine with this model alone. */
  uint64_t arena_bytes;
  uint64_t state_bytes;
  uint64_t page_bytes;
  uint64_t resident_budget_bytes; /* The smallest budget that keeps every page on the device. */
  uint64_t entries;
  uint64_t kernels;
  uint64_t pages;
  uint64_t identity;       /* A checksum of the weights and the program, whatever its plan. */
  uint64_t reserved_bytes; /* The part of the smallest budget that flashmem_model_charge may use. */
  uint64_t attachments;
  uint64_t expert_pages; /* Of `pages`, the last ones, which a run reads only if it chooses them. */
  uint64_t apis;         /* The sum of each flashmem_api that it has kernels for. */
} flashmem_package_info;

/* Bytes that a package carries for a library above the runtime, such as a tokenizer's tables. */
typedef struct flashmem_attachment_info {
  size_t struct_size;
  const char* name;
  uint64_t size_bytes;
} flashmem_attachment_info;

/* The sizes of a tensor may vary from run to run. `shape` then has the bound of each axis, and
 * `size_bytes` the most that the tensor can hold. */
typedef struct flashmem_tensor_info {
  const char* name;
  const char* dtype;
  const uint64_t* shape;
  size_t rank;
  uint64_t size_bytes;
} flashmem_tensor_info;

typedef struct flashmem_entry_info {
  size_t struct_size;
  const char* name;
  const flashmem_tensor_info* inputs;
  size_t input_count;
  const flashmem_tensor_info* outputs;
  size_t output_count;
  uint64_t launches;
  uint64_t max_spans; /* Room for the trace of a run that nothing overtakes, and has no loop. */
  /* The same tensors with each axis at its least. An axis is fixed where the two agree. */
  const flashmem_tensor_info* min_inputs;
  const flashmem_tensor_info* min_outputs;
  const char* alias; /* Another name that finds the entry, or "". */
} flashmem_entry_info;

/* Reads and verifies a package's program. Needs no device. */
FLASHMEM_API flashmem_status flashmem_package_open(const flashmem_source* source,
                                                   flashmem_package** package);
FLASHMEM_API void flashmem_package_release(flashmem_package* package);
/* Pointers in the results live as long as the package. */
FLASHMEM_API flashmem_status flashmem_package_get_info(const flashmem_package* package,
                                                       flashmem_package_info* info);
FLASHMEM_API flashmem_status flashmem_package_get_entry(const flashmem_package* package,
                                                        size_t index, flashmem_entry_info* info);
FLASHMEM_API flashmem_status flashmem_package_get_attachment(const flashmem_package* package,
                                                             size_t index,
                                                             flashmem_attachment_info* info);
/* The first entry with this name (unless NULL) that takes these inputs' shapes (unless NULL). */
FLASHMEM_API flashmem_status flashmem_package_find_entry(const flashmem_package* package,
                                                         const char* name,
                                                         const flashmem_tensor_info* inputs,
                                                         size_t input_count, size_t* index);

/* ---- Engines and models ---- */

/* How pages reach the device. The answer is the same on every route. */
typedef enum flashmem_upload_route {
  FLASHMEM_UPLOAD_AUTO = 0,  /* Mapped, if the device shares the host's memory and allows it. */
  FLASHMEM_UPLOAD_COPY = 1,  /* Read into staging, from which the device copies. */
  FLASHMEM_UPLOAD_MAPPED = 2 /* Read into the slot itself. A package that cannot be is refused. */
} flashmem_upload_route;

typedef struct flashmem_engine_options {
  size_t struct_size;
  uint64_t budget_bytes; /* 0: no limit. */
  uint32_t device_type;
  uint32_t device_index;
  uint64_t read_bytes_per_second; /* Slows reads, to try a slower flash. */
  uint32_t readers;               /* Reader threads, at most 8. */
  uint32_t max_queued_launches;   /* Lower these two to leave the GPU to the UI more often. */
  uint64_t max_queued_flops;
  const char* cache_dir; /* Else FLASHMEM_CACHE_DIR, else the user's cache. "" turns it off. */
  uint64_t upload_route;
  uint64_t api;
  /* If not 0, a load that compiles returns with its first kernel, and a run waits for each later
   * one as it gets there. A kernel that the driver rejects then fails the runs and not the load. */
  uint64_t start_early;
  uint64_t low_priority; /* If not 0, asks the driver to put other work, such as the UI's, first. */
} flashmem_engine_options;

typedef struct flashmem_engine_stats {
  size_t struct_size;
  uint64_t budget_bytes;
  uint64_t used_bytes;
  uint64_t peak_bytes;
  uint64_t bytes_read;
  uint64_t models;
  uint64_t queued;
  uint64_t runs;
  uint64_t preemptions;
  uint64_t memory_waits; /* Urgent requests that waited because their activations did not fit. */
  uint64_t state_waits;  /* Urgent requests that waited for a run that was using their state. */
  double context_ms;
  uint64_t bytes_mapped; /* The part of `bytes_read` that took the mapped route. */
  uint64_t expert_hits;  /* Expert pages that were on the device when a run chose them. */
  uint64_t expert_misses;
  uint64_t api;
  char api_reason[256]; /* Why the automatic choice did not take the other API, if it tried that. */
} flashmem_engine_stats;

typedef enum flashmem_wait_reason {
  FLASHMEM_WAIT_NONE = 0,
  FLASHMEM_WAIT_QUEUE = 1,  /* Behind requests of the same or a higher priority. */
  FLASHMEM_WAIT_MEMORY = 2, /* The budget could not hold its activations beside another run's. */
  FLASHMEM_WAIT_STATE = 3   /* An unfinished run of the same model was using the state. */
} flashmem_wait_reason;

/* How the latest chunk of a model's pages was read. */
typedef enum flashmem_read_route {
  FLASHMEM_READ_ROUTE_NONE = 0,
  FLASHMEM_READ_ROUTE_CACHED = 1, /* From memory, or through the page cache. */
  FLASHMEM_READ_ROUTE_DIRECT = 2, /* Around the page cache. */
  FLASHMEM_READ_ROUTE_DROPPED = 3 /* Through it, or possibly so, and then dropped from it. */
} flashmem_read_route;

/* How that chunk reached its slot. */
typedef enum flashmem_slot_route {
  FLASHMEM_SLOT_ROUTE_NONE = 0,
  FLASHMEM_SLOT_ROUTE_DEVICE_COPY = 1, /* The copy route. */
  FLASHMEM_SLOT_ROUTE_HOST_COPY = 2,   /* The mapped route, by way of staging. */
  FLASHMEM_SLOT_ROUTE_IN_PLACE = 3     /* The mapped route, where a slot is ordinary memory. */
} flashmem_slot_route;

typedef struct flashmem_model_stats {
  size_t struct_size;
  uint64_t peak_bytes; /* The engine's. */
  uint64_t kept_bytes; /* Pages that now stay on the device between runs. */
  uint64_t runs;
  uint64_t kernels_compiled; /* At load; the others came from the cache. */
  double load_ms;
  /* The rest describes the latest successful run. */
  uint64_t bytes_read; /* Includes what was read ahead for it. */
  double last_run_ms;  /* From its first turn to its outputs. */
  double stall_ms;     /* Waiting for pages to be read. */
  double wait_ms;      /* Before its first turn. */
  uint32_t wait_reason;
  uint32_t preemptions;
  uint64_t expert_hits;
  uint64_t expert_misses;
  uint64_t cached_bytes; /* Expert pages that are on the device now, beside `kept_bytes`. */
  uint32_t read_route;
  uint32_t slot_route;
} flashmem_model_stats;

FLASHMEM_API flashmem_status flashmem_engine_create(const flashmem_engine_options* options,
                                                    flashmem_engine** engine);
/* Closes every model, and frees the threads and the device. */
FLASHMEM_API void flashmem_engine_close(flashmem_engine* engine);
/* The engine closes once its models are released too. */
FLASHMEM_API void flashmem_engine_release(flashmem_engine* engine);
FLASHMEM_API flashmem_status flashmem_engine_get_device(flashmem_engine* engine,
                                                        flashmem_device_info* info);
FLASHMEM_API flashmem_status flashmem_engine_get_stats(flashmem_engine* engine,
                                                       flashmem_engine_stats* stats);
/* Returns once the engine is within the new budget. Runs continue. */
FLASHMEM_API flashmem_status flashmem_engine_set_budget(flashmem_engine* engine,
                                                        uint64_t budget_bytes);
/* Frees every page and all else that runs can make again. The budget stays, and runs continue. */
FLASHMEM_API flashmem_status flashmem_engine_trim(flashmem_engine* engine);
/* Declares that these models run in this order, over and over. Replaces the last declaration. */
FLASHMEM_API flashmem_status flashmem_engine_set_pipeline(flashmem_engine* engine,
                                                          flashmem_model* const* models,
                                                          size_t count);

FLASHMEM_API flashmem_status flashmem_model_load(flashmem_engine* engine,
                                                 const flashmem_source* source,
                                                 flashmem_model** model);
/* Ends the model's requests with FLASHMEM_CLOSED, and frees its device memory and file. */
FLASHMEM_API void flashmem_model_close(flashmem_model* model);
/* Closes the model, and frees the handle. */
FLASHMEM_API void flashmem_model_release(flashmem_model* model);
/* Owned by the model. */
FLASHMEM_API const flashmem_package* flashmem_model_package(const flashmem_model* model);
FLASHMEM_API flashmem_status flashmem_model_get_stats(flashmem_model* model,
                                                      flashmem_model_stats* stats);
/* Starts reading the pages that the model's next run needs first, and returns. If no run is
 * queued, its hottest experts follow. */
FLASHMEM_API flashmem_status flashmem_model_prefetch(flashmem_model* model);
/* An expert page's heat is a count of its uses that decays, and decides which pages stay. These
 * copy that of `count` of the package's `expert_pages`, from number `first`. */
FLASHMEM_API flashmem_status flashmem_model_get_heat(flashmem_model* model, uint64_t first,
                                                     uint64_t count, float* heat);
FLASHMEM_API flashmem_status flashmem_model_set_heat(flashmem_model* model, uint64_t first,
                                                     uint64_t count, const float* heat);
/* Zeroes the model's own state, after any run of this model that has begun. */
FLASHMEM_API flashmem_status flashmem_model_reset_state(flashmem_model* model);
/* Reads the whole of attachment `index`, whose size is `size_bytes`, and checks it. */
FLASHMEM_API flashmem_status flashmem_model_read_attachment(flashmem_model* model, size_t index,
                                                            void* to, uint64_t size_bytes);
/* Counts the caller's own memory in the budget: call it before allocating. The package's
 * `reserved_bytes` are used first. Beyond them pages make way, and FLASHMEM_BUDGET_TOO_SMALL means
 * that the engine's models could no longer run. Closing the model refunds everything. */
FLASHMEM_API flashmem_status flashmem_model_charge(flashmem_model* model, uint64_t size_bytes);
FLASHMEM_API void flashmem_model_refund(flashmem_model* model, uint64_t size_bytes);

/* ---- States ----
 *
 * A run that names no state uses the model's own. A state made here is touched only by runs that
 * name it. The smallest budget has room for one state: the first that is made takes that room,
 * unless the model's own has been run since its last reset. Every other state in use, the model's
 * own included, takes `state_bytes` and 256 for each buffer, or fails with
 * FLASHMEM_BUDGET_TOO_SMALL.
 */

/* The state starts as zeros. */
FLASHMEM_API flashmem_status flashmem_state_create(flashmem_model* model, flashmem_state** state);
/* Ends the state's requests with FLASHMEM_CLOSED, and frees its memory and the handle. */
FLASHMEM_API void flashmem_state_release(flashmem_state* state);
/* These copy a range of one of the state's buffers, after any run on it that has begun. */
FLASHMEM_API flashmem_status flashmem_state_read(flashmem_state* state, size_t buffer,
                                                 uint64_t offset, void* to, uint64_t size_bytes);
FLASHMEM_API flashmem_status flashmem_state_write(flashmem_state* state, size_t buffer,
                                                  uint64_t offset, const void* from,
                                                  uint64_t size_bytes);

/* ---- Runs ---- */

typedef struct flashmem_buffer {
  void* data;          /* Row-major and dense. An output with NULL here is not copied out. */
  uint64_t size_bytes; /* Exactly the tensor's; or, if its sizes vary, at least this run's. */
} flashmem_buffer;

typedef enum flashmem_span_kind {
  FLASHMEM_SPAN_READ = 0,   /* A chunk of page `index`, on reader `lane`. */
  FLASHMEM_SPAN_UPLOAD = 1, /* A chunk of page `index`. */
  FLASHMEM_SPAN_LAUNCH = 2, /* Launch `index`. */
  FLASHMEM_SPAN_STALL = 3,  /* Launch `index` waiting for a page. */
  FLASHMEM_SPAN_ROWS = 4,   /* Rows of table `index`, on reader `lane`. */
  FLASHMEM_SPAN_HIT = 5,    /* The moment that expert page `index` was chosen, and was there. */
  FLASHMEM_SPAN_MISS = 6    /* The same for one that had to be read. */
} flashmem_span_kind;

typedef struct flashmem_span {
  uint16_t kind;
  uint16_t lane;
  uint32_t index;
  uint64_t size_bytes;
  int64_t start_ns; /* On the host's monotonic clock. */
  int64_t end_ns;
} flashmem_span;

/* Everything that this points to must stay valid until the run has ended. */
typedef struct flashmem_run_options {
  size_t struct_size;
  size_t entry;
  const flashmem_buffer* inputs; /* In the entry's order. */
  size_t input_count;
  const flashmem_buffer* outputs;
  size_t output_count;
  int64_t priority; /* A higher one overtakes a lower one at the next launch. */
  void* user;
  /* flashmem_run calls this on its own thread about every 50 ms. Non-zero cancels the run.
   * It may close, which takes effect after the run, and must not release or wait. */
  int (*interrupted)(void* user);
  /* Called when a submitted run ends, with the engine locked: it must only signal a thread. */
  void (*finished)(void* user);
  /* If set, the run is traced, which allocates. `*span_count` may come back above the capacity. */
  flashmem_span* spans;
  size_t span_capacity;
  size_t* span_count;
  /* For each input, its `rank` sizes in this run. NULL, for one or for all, means the bounds. */
  const uint64_t* const* input_shapes;
  /* For each output, room for `rank` sizes, or NULL. Filled even if its buffer is too small. */
  uint64_t* const* output_shapes;
  flashmem_state* state; /* One of this model's, or NULL for its own. */
} flashmem_run_options;

/* Checks a run's `input_shapes` and fills its `output_shapes`, without running or allocating.
 * A size that only the run can find gets an upper bound. So does one that follows from an input's
 * value, if `inputs` is NULL. `outputs` is not used. */
FLASHMEM_API flashmem_status flashmem_package_get_output_shapes(const flashmem_package* package,
                                                                const flashmem_run_options* run);

/* Runs on the calling thread, in its turn. */
FLASHMEM_API flashmem_status flashmem_run(flashmem_model* model, const flashmem_run_options* run);
/* Queues a run. `*request` is NULL, or an ended request to use again without allocating. */
FLASHMEM_API flashmem_status flashmem_submit(flashmem_model* model, const flashmem_run_options* run,
                                             flashmem_request** request);
/* Waits for the end, and returns the run's own status. */
FLASHMEM_API flashmem_status flashmem_request_wait(flashmem_request* request);
/* Stops the run at its next launch, unless it ends first. Does not wait. */
FLASHMEM_API void flashmem_request_cancel(flashmem_request* request);
/* Cancels, waits, and frees the handle. */
FLASHMEM_API void flashmem_request_release(flashmem_request* request);

#ifdef __cplusplus
}
#endif

#endif /* FLASHMEM_H_ */
