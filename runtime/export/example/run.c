/* Runs a model once. Each input and output is a file of raw, row-major values.
 *
 *   run PACKAGE BUDGET_MIB [--entry ENTRY] INPUT... OUTPUT...
 *   run_NAME    BUDGET_MIB [--entry ENTRY] INPUT... OUTPUT...    for a model inside its library
 *
 * A budget of 0 is no limit. ENTRY is an entry point's name or number, and by default the first.
 * Without the files, it lists the entry points, and the files that the chosen one needs.
 * An input that takes a range of sizes is FILE@SHAPE, such as ids.bin@1x128, or else at its bounds.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "flashmem.h"
#ifdef MODEL_HEADER
#include MODEL_HEADER
#endif

static void stop(const char* message, const char* subject) {
  fprintf(stderr, "error: %s%s\n", message, subject);
  exit(1);
}

static void check(flashmem_status status) {
  if (status != FLASHMEM_OK) stop(flashmem_last_error(), "");
}

static void* allocate(uint64_t count, size_t size_bytes) {
  void* memory = calloc(count + 1, size_bytes);
  if (!memory) stop("out of memory", "");
  return memory;
}

/* The inputs, or the outputs, of a run. */
typedef struct side {
  size_t count;
  const flashmem_tensor_info* least;
  const flashmem_tensor_info* most;
  flashmem_buffer* buffers;
  uint64_t** shapes;
} side;

/* With room for the bounds, at which the shapes start. */
static side make_side(size_t count, const flashmem_tensor_info* least,
                      const flashmem_tensor_info* most) {
  const side made = {count, least, most, allocate(count, sizeof(flashmem_buffer)),
                     allocate(count, sizeof(uint64_t*))};
  for (size_t i = 0; i < count; ++i) {
    made.buffers[i] = (flashmem_buffer){allocate(most[i].size_bytes, 1), most[i].size_bytes};
    made.shapes[i] = allocate(most[i].rank, sizeof(uint64_t));
    for (size_t axis = 0; axis < most[i].rank; ++axis) made.shapes[i][axis] = most[i].shape[axis];
  }
  return made;
}

static void release(side tensors) {
  for (size_t i = 0; i < tensors.count; ++i) {
    free(tensors.buffers[i].data);
    free(tensors.shapes[i]);
  }
  free(tensors.buffers);
  free(tensors.shapes);
}

static int varies(side tensors, size_t i) {
  for (size_t axis = 0; axis < tensors.most[i].rank; ++axis) {
    if (tensors.least[i].shape[axis] != tensors.most[i].shape[axis]) return 1;
  }
  return 0;
}

static void print_shape(FILE* to, size_t rank, const uint64_t* least, const uint64_t* most) {
  for (size_t axis = 0; axis < rank; ++axis) {
    fprintf(to, "%s%" PRIu64, axis ? "x" : "", least[axis]);
    if (most[axis] != least[axis]) fprintf(to, "..%" PRIu64, most[axis]);
  }
  fprintf(to, "\n");
}

static void describe(const char* kind, side tensors) {
  for (size_t i = 0; i < tensors.count; ++i) {
    const flashmem_tensor_info* most = &tensors.most[i];
    fprintf(stderr, "%s %s: %s, ", kind, most->name, most->dtype);
    if (varies(tensors, i)) {
      print_shape(stderr, most->rank, tensors.least[i].shape, most->shape);
    } else {
      fprintf(stderr, "%" PRIu64 " bytes\n", most->size_bytes);
    }
  }
}

/* Takes the @SHAPE off the end of an argument. */
static void take_shape(char* argument, size_t rank, uint64_t* shape) {
  char* const mark = strrchr(argument, '@');
  char* next = mark;
  if (!mark || strchr(mark, '/')) return;
  for (size_t axis = 0; axis < rank; ++axis) {
    const int is_size = next[1] >= '0' && next[1] <= '9';
    if (is_size) shape[axis] = strtoull(next + 1, &next, 10);
    if (!is_size || *next != (axis + 1 < rank ? 'x' : '\0')) {
      stop("give a size for each axis, as in ids.bin@1x128, and not ", argument);
    }
  }
  *mark = '\0';
}

/* The part of a buffer that its shape covers. A type's name ends in its bits, except bool's. */
static flashmem_buffer live_part(side tensors, size_t i) {
  const char* bits = strpbrk(tensors.most[i].dtype, "123456789");
  flashmem_buffer part = {tensors.buffers[i].data, bits ? strtoull(bits, NULL, 10) / 8 : 1};
  for (size_t axis = 0; axis < tensors.most[i].rank; ++axis) {
    part.size_bytes *= tensors.shapes[i][axis];
  }
  return part;
}

static void read_input(const char* path, side inputs, size_t i) {
  const flashmem_buffer to = live_part(inputs, i);
  FILE* file = fopen(path, "rb");
  if (!file) stop("cannot open ", path);
  uint64_t size_bytes = fread(to.data, 1, to.size_bytes, file);
  const int is_longer = fgetc(file) != EOF;
  if (ferror(file)) stop("cannot read ", path);
  fclose(file);
  if (size_bytes == to.size_bytes && !is_longer) return;
  fprintf(stderr,
          "error: %s has %s%" PRIu64 " bytes, and input %s takes %" PRIu64 "; write raw %s values",
          path, is_longer ? "more than " : "", size_bytes, inputs.most[i].name,
          (uint64_t)to.size_bytes, inputs.most[i].dtype);
  if (varies(inputs, i)) fprintf(stderr, ", and give their shape as FILE@SHAPE if it is not");
  if (inputs.most[i].rank) fprintf(stderr, varies(inputs, i) ? " " : " of shape ");
  print_shape(stderr, inputs.most[i].rank, inputs.shapes[i], inputs.shapes[i]);
  exit(1);
}

static void refuse_overwriting(const char* output, const char* input) {
  struct stat written, read;
  if (input && !stat(output, &written) && !stat(input, &read) && S_ISREG(written.st_mode) &&
      written.st_dev == read.st_dev && written.st_ino == read.st_ino) {
    stop("this output is also an input, so choose another name: ", output);
  }
}

static void write_file(const char* path, flashmem_buffer from) {
  FILE* file = fopen(path, "wb");
  if (!file || fwrite(from.data, 1, from.size_bytes, file) != from.size_bytes || fclose(file)) {
    stop("cannot write ", path);
  }
}

static uint64_t parse_mebibytes(const char* text) {
  char* end = NULL;
  const double mebibytes = text ? strtod(text, &end) : -1;
  if (!(mebibytes >= 0 && mebibytes < 1e9) || end == text || *end != '\0') {
    stop("give the budget as a number of MiB, or 0 for no limit; see the top of run.c", "");
  }
  return (uint64_t)(mebibytes * (1 << 20));
}

static flashmem_entry_info entry_at(const flashmem_package* package, size_t index) {
  flashmem_entry_info entry = {.struct_size = sizeof entry};
  check(flashmem_package_get_entry(package, index, &entry));
  return entry;
}

static void list_entries(const flashmem_package* package) {
  flashmem_package_info info = {.struct_size = sizeof info};
  check(flashmem_package_get_info(package, &info));
  for (size_t i = 0; info.entries > 1 && i < info.entries; ++i) {
    fprintf(stderr, "--entry %zu, or --entry %s\n", i, entry_at(package, i).name);
  }
}

/* A name comes before a number, since an entry may be named by its one size. */
static size_t find_entry(const flashmem_package* package, const char* text) {
  size_t index = 0;
  char* end = NULL;
  if (text && flashmem_package_find_entry(package, text, NULL, 0, &index) == FLASHMEM_OK) {
    return index;
  }
  if (text) index = strtoul(text, &end, 10);
  if (!text || end == text || *end != '\0') {
    list_entries(package);
    stop("give an entry point's name or number after --entry, and not ", text ? text : "nothing");
  }
  return index;
}

int main(int count, char** arguments) {
  char** next = arguments + 1;
  flashmem_source source = {.struct_size = sizeof source};
#ifdef FIND_MODEL
  FIND_MODEL(&source);
#else
  if (!*next) stop("usage: run PACKAGE BUDGET_MIB [--entry ENTRY] INPUT... OUTPUT...", "");
  source.path = *next++;
#endif
  flashmem_engine_options options = {.struct_size = sizeof options};
  options.budget_bytes = parse_mebibytes(*next++);

  flashmem_engine* engine = NULL;
  flashmem_model* model = NULL;
  check(flashmem_engine_create(&options, &engine));
  check(flashmem_model_load(engine, &source, &model));
  const flashmem_package* package = flashmem_model_package(model);
  size_t index = 0;
  if (*next && strcmp(*next, "--entry") == 0) {
    index = find_entry(package, next[1]);
    next += 2;
  }
  const flashmem_entry_info entry = entry_at(package, index);
  const side inputs = make_side(entry.input_count, entry.min_inputs, entry.inputs);
  const side outputs = make_side(entry.output_count, entry.min_outputs, entry.outputs);
  if ((size_t)(arguments + count - next) != inputs.count + outputs.count) {
    list_entries(package);
    describe("input", inputs);
    describe("output", outputs);
    stop("give one file for each of these, in this order", "");
  }

  flashmem_run_options run = {.struct_size = sizeof run,
                              .entry = index,
                              .input_count = inputs.count,
                              .outputs = outputs.buffers,
                              .output_count = outputs.count,
                              .input_shapes = (const uint64_t* const*)inputs.shapes,
                              .output_shapes = outputs.shapes};
  for (size_t i = 0; i < inputs.count; ++i) {
    if (varies(inputs, i)) take_shape(next[i], inputs.most[i].rank, inputs.shapes[i]);
  }
  /* This refuses shapes that are out of range, before a file is read by them. */
  check(flashmem_package_get_output_shapes(package, &run));
  for (char** output = next + inputs.count; *output; ++output) {
    refuse_overwriting(*output, source.path);
    for (size_t i = 0; i < inputs.count; ++i) refuse_overwriting(*output, next[i]);
  }
  for (size_t i = 0; i < inputs.count; ++i) read_input(*next++, inputs, i);
  run.inputs = inputs.buffers;
  check(flashmem_run(model, &run));
  for (size_t i = 0; i < outputs.count; ++i) {
    write_file(*next++, live_part(outputs, i));
    if (!varies(outputs, i)) continue;
    printf("output %s: ", outputs.most[i].name);
    print_shape(stdout, outputs.most[i].rank, outputs.shapes[i], outputs.shapes[i]);
  }

  flashmem_device_info device = {.struct_size = sizeof device};
  flashmem_model_stats stats = {.struct_size = sizeof stats};
  check(flashmem_engine_get_device(engine, &device));
  check(flashmem_model_get_stats(model, &stats));
  printf("%s: %.1f ms, %" PRIu64 " bytes at the peak\n", device.name, stats.last_run_ms,
         stats.peak_bytes);

  release(inputs);
  release(outputs);
  flashmem_model_release(model);
  flashmem_engine_release(engine);
  return 0;
}
