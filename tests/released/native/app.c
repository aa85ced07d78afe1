/* An app written against the released header, which lies beside it.
 *
 *   app PACKAGE MIN_BUDGET INPUT OUTPUT
 *
 * It calls every function, and writes the first output. Each struct that the library fills is
 * followed by a fence, which shows a write past its released size.
 */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "flashmem.h"

#define REQUIRE(condition)                                                               \
  do {                                                                                   \
    if (!(condition)) {                                                                  \
      fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, flashmem_last_error()); \
      exit(1);                                                                           \
    }                                                                                    \
  } while (0)
#define OK(call) REQUIRE((call) == FLASHMEM_OK)
#define FENCED(type, name) \
  struct {                 \
    type it;               \
    uint64_t fence;        \
  } name = {{.struct_size = sizeof(type)}, UINT64_MAX}
#define INTACT(name) REQUIRE((name).fence == UINT64_MAX)

static void* read_file(const char* path, uint64_t* size) {
  FILE* file = fopen(path, "rb");
  REQUIRE(file && fseek(file, 0, SEEK_END) == 0);
  *size = (uint64_t)ftell(file);
  rewind(file);
  void* data = malloc(*size);
  REQUIRE(fread(data, 1, *size, file) == *size);
  fclose(file);
  return data;
}

static void finished(void* user) { sem_post(user); }

static void describe(const flashmem_tensor_info* tensors, size_t count) {
  for (size_t at = 0; at < count; ++at) {
    printf("%s %s", tensors[at].name, tensors[at].dtype);
    for (size_t axis = 0; axis < tensors[at].rank; ++axis) {
      printf(" %llu", (unsigned long long)tensors[at].shape[axis]);
    }
    printf("\n");
  }
}

int main(int argc, char** argv) {
  REQUIRE(argc >= 5);
  const uint64_t least = strtoull(argv[2], NULL, 10);
  size_t count = 0;
  OK(flashmem_device_count(&count));
  FENCED(flashmem_device_info, device);
  OK(flashmem_device_get(count - 1, &device.it));
  REQUIRE(device.it.name[0] && device.it.max_group_size > 0);

  flashmem_source by_path = {.struct_size = sizeof by_path, .path = argv[1]};
  flashmem_package* package = NULL;
  OK(flashmem_package_open(&by_path, &package));
  FENCED(flashmem_package_info, info);
  OK(flashmem_package_get_info(package, &info.it));
  REQUIRE(info.it.min_budget_bytes == least && strcmp(info.it.target, "gpu") == 0);
  FENCED(flashmem_entry_info, entry);
  OK(flashmem_package_get_entry(package, info.it.entries - 1, &entry.it));
  size_t index = 99;
  OK(flashmem_package_find_entry(package, NULL, entry.it.inputs, entry.it.input_count, &index));
  REQUIRE(index == info.it.entries - 1);
  REQUIRE(flashmem_package_find_entry(package, "none", NULL, 0, &count) ==
          FLASHMEM_INVALID_ARGUMENT);
  describe(entry.it.inputs, entry.it.input_count);
  describe(entry.it.outputs, entry.it.output_count);

  flashmem_engine_options options = {.struct_size = sizeof options, .budget_bytes = least - 1};
  flashmem_engine* engine = NULL;
  flashmem_model* models[3] = {NULL};
  OK(flashmem_engine_create(&options, &engine));
  OK(flashmem_engine_get_device(engine, &device.it));
  REQUIRE(flashmem_model_load(engine, &by_path, &models[0]) == FLASHMEM_BUDGET_TOO_SMALL);
  OK(flashmem_engine_set_budget(engine, least));
  OK(flashmem_model_load(engine, &by_path, &models[0]));
  OK(flashmem_package_get_info(flashmem_model_package(models[0]), &info.it));

  flashmem_buffer input = {0};
  input.data = read_file(argv[3], &input.size_bytes);
  const uint64_t size = entry.it.outputs[0].size_bytes;
  flashmem_buffer output = {malloc(size), size};
  /* A library that read options past their released size would find wild pointers there. */
  struct {
    flashmem_run_options it;
    unsigned char beyond[128];
  } run = {{sizeof run.it, index, &input, 1, &output, 1}, {0}};
  memset(run.beyond, 0xAB, sizeof run.beyond);
  OK(flashmem_run(models[0], &run.it));
  void* first = memcpy(malloc(size), output.data, size);
  FENCED(flashmem_model_stats, stats);
  OK(flashmem_model_get_stats(models[0], &stats.it));
  REQUIRE(stats.it.runs == 1 && stats.it.peak_bytes <= least && stats.it.bytes_read > 0);
  --input.size_bytes;
  REQUIRE(flashmem_run(models[0], &run.it) == FLASHMEM_INVALID_ARGUMENT);
  ++input.size_bytes;

  OK(flashmem_engine_set_budget(engine, 0));
  flashmem_source in_memory = {.struct_size = sizeof in_memory};
  in_memory.memory = read_file(argv[1], &in_memory.length);
  OK(flashmem_model_load(engine, &in_memory, &models[1]));
  flashmem_source by_descriptor = {.struct_size = sizeof by_descriptor,
                                   .descriptor = open(argv[1], O_RDONLY),
                                   .read_mode = FLASHMEM_READ_BUFFERED};
  OK(flashmem_model_load(engine, &by_descriptor, &models[2]));
  close(by_descriptor.descriptor);
  OK(flashmem_engine_set_pipeline(engine, models, 3));

  sem_t done;
  sem_init(&done, 0, 0);
  run.it.user = &done;
  run.it.finished = finished;
  run.it.spans = calloc(entry.it.max_spans, sizeof(flashmem_span));
  run.it.span_capacity = entry.it.max_spans;
  run.it.span_count = &count;
  flashmem_request* request = NULL;
  for (int at = 0; at < 3; ++at) {
    memset(output.data, 0, size);
    OK(flashmem_engine_trim(engine));
    OK(flashmem_model_reset_state(models[at]));
    OK(flashmem_model_prefetch(models[at]));
    OK(flashmem_submit(models[at], &run.it, &request));
    sem_wait(&done);
    OK(flashmem_request_wait(request));
    REQUIRE(memcmp(first, output.data, size) == 0 && count <= entry.it.max_spans);
    uint64_t launches = 0;
    while (count--) launches += run.it.spans[count].kind == FLASHMEM_SPAN_LAUNCH;
    REQUIRE(launches == entry.it.launches);
  }
  FENCED(flashmem_engine_stats, totals);
  OK(flashmem_engine_get_stats(engine, &totals.it));
  REQUIRE(totals.it.models == 3 && totals.it.runs == 4);
  OK(flashmem_submit(models[0], &run.it, &request));
  flashmem_request_cancel(request);
  const flashmem_status status = flashmem_request_wait(request);
  REQUIRE(status == FLASHMEM_OK || status == FLASHMEM_CANCELLED);
  flashmem_request_release(request);

  INTACT(device);
  INTACT(info);
  INTACT(entry);
  INTACT(stats);
  INTACT(totals);
  flashmem_model_close(models[0]);
  REQUIRE(flashmem_run(models[0], &run.it) == FLASHMEM_CLOSED);
  flashmem_engine_close(engine);
  flashmem_engine_release(engine);
  for (int at = 0; at < 3; ++at) flashmem_model_release(models[at]);
  flashmem_package_release(package);
  FILE* file = fopen(argv[4], "wb");
  REQUIRE(file && fwrite(first, 1, size, file) == size && fclose(file) == 0);
  return 0;
}
