// libFuzzer target for a saved conversation, and for any calls that follow its restoring.
//
// An input is some calls and then a file, or a description that is given a true header and cache.
// The core is a stand-in that has the tables in $FLASHMEM_FUZZ_TABLES, and computes nothing. The
// library's sources come before this file in one translation unit.
#include <sys/mman.h>

#include <fstream>
#include <functional>
#include <iterator>

namespace {

using namespace flashmem::text;

constexpr size_t kCallBytes = 16;
constexpr std::array<const char*, 3> kTableNames = {"decoder", "tokenizer", "template"};
constexpr std::array<std::string_view, 4> kEntryNames = {"feed", "prefill", "decode", "select"};

std::array<std::string, 3> tables;
flashmem_text* fuzzed_text;
flashmem_conversation* fuzzed_chat;
std::string empty_path, saved_path;
int32_t chosen_token;

void insist(bool holds) {
  if (holds) return;
  std::fprintf(stderr, "last error: %s\n", flashmem_text_last_error());
  std::abort();
}

const Layout& fuzzed_layout() { return fuzzed_text->language->layout; }

std::string content_of(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string file_around(std::string_view description) {
  FileHeader header{kMagic, kFileVersion, 0, description.size(), 0, 0, 0, 0};
  header.description_checksum = flashmem::checksum(description.data(), description.size());
  static const std::string zeros(kBlockBytes, '\0');
  catching([&] {
    const auto progress = parse_description(description, fuzzed_layout(), "").progress;
    for_each_block(*fuzzed_text->language, progress, [&](const Block& block) {
      header.cache_checksum =
          flashmem::checksum(zeros.data(), block.size_bytes, header.cache_checksum);
      header.cache_bytes += block.size_bytes;
    });
  });
  header.own_checksum = header.summed();
  std::string file(reinterpret_cast<const char*>(&header), sizeof header);
  return file.append(description).append(header.cache_bytes, '\0');
}

Ids tokens_of(flashmem_conversation* chat) {
  Ids ids(fuzzed_layout().max_length);
  size_t count = 0;
  insist(flashmem_conversation_get_tokens(chat, ids.data(), ids.size(), &count) == FLASHMEM_OK);
  insist(count <= ids.size());
  ids.resize(count);
  return ids;
}

// Returns whether the call was taken. One that is refused must change nothing.
bool make_call(flashmem_conversation* chat, uint8_t kind, uint8_t number) {
  const Ids before = tokens_of(chat), ids(number % 16, number);
  const std::string message(number % 32, 'q');
  flashmem_generation generation{};
  generation.struct_size = sizeof generation;
  generation.max_tokens = kind / 4;
  const std::array<std::function<flashmem_status()>, 4> calls = {
      [&] {
        return flashmem_conversation_reply(chat, message.data(), message.size(), &generation);
      },
      [&] { return flashmem_conversation_generate(chat, &generation); },
      [&] { return flashmem_conversation_feed(chat, ids.data(), ids.size(), nullptr); },
      [&] { return flashmem_conversation_rewind(chat, number); }};
  if (const flashmem_status status = calls[kind % 4](); status != FLASHMEM_OK) {
    insist(status == FLASHMEM_INVALID_ARGUMENT && tokens_of(chat) == before);
    return false;
  }
  chosen_token = number;
  for (flashmem_step step{sizeof step, 0, 0, "", 0}; step.token >= 0;) {
    insist(flashmem_conversation_next(chat, &step) == FLASHMEM_OK);
    insist(is_utf8({step.text, step.text_bytes}));
  }
  return true;
}

}  // namespace

extern "C" {

const char* flashmem_last_error(void) { return ""; }
const flashmem_package* flashmem_model_package(const flashmem_model*) { return nullptr; }
flashmem_status flashmem_model_charge(flashmem_model*, uint64_t) { return FLASHMEM_OK; }
void flashmem_model_refund(flashmem_model*, uint64_t) {}
flashmem_status flashmem_state_create(flashmem_model*, flashmem_state**) { return FLASHMEM_OK; }
void flashmem_state_release(flashmem_state*) {}

flashmem_status flashmem_package_get_info(const flashmem_package*, flashmem_package_info* info) {
  info->attachments = tables.size();
  info->expert_pages = 3;
  return FLASHMEM_OK;
}

flashmem_status flashmem_model_get_heat(flashmem_model*, uint64_t, uint64_t count, float* heat) {
  std::fill_n(heat, count, 1.0F);
  return FLASHMEM_OK;
}

flashmem_status flashmem_model_set_heat(flashmem_model*, uint64_t, uint64_t, const float*) {
  return FLASHMEM_OK;
}

flashmem_status flashmem_package_get_attachment(const flashmem_package*, size_t index,
                                                flashmem_attachment_info* info) {
  *info = {sizeof *info, kTableNames.at(index), tables.at(index).size()};
  return FLASHMEM_OK;
}

flashmem_status flashmem_model_read_attachment(flashmem_model*, size_t index, void* to,
                                               uint64_t size_bytes) {
  tables.at(index).copy(static_cast<char*>(to), size_bytes);
  return FLASHMEM_OK;
}

flashmem_status flashmem_package_find_entry(const flashmem_package*, const char* name,
                                            const flashmem_tensor_info*, size_t, size_t* index) {
  *index = std::find(kEntryNames.begin(), kEntryNames.end(), name) - kEntryNames.begin();
  return FLASHMEM_OK;
}

flashmem_status flashmem_package_get_entry(const flashmem_package*, size_t index,
                                           flashmem_entry_info* info) {
  info->output_count = index / 2;
  return FLASHMEM_OK;
}

flashmem_status flashmem_state_read(flashmem_state*, size_t, uint64_t, void* to,
                                    uint64_t size_bytes) {
  std::memset(to, 0, size_bytes);
  return FLASHMEM_OK;
}

flashmem_status flashmem_state_write(flashmem_state*, size_t, uint64_t, const void*, uint64_t) {
  return FLASHMEM_OK;
}

flashmem_status flashmem_package_get_output_shapes(const flashmem_package*,
                                                   const flashmem_run_options*) {
  return FLASHMEM_OK;
}

flashmem_status flashmem_run(flashmem_model*, const flashmem_run_options* run) {
  *static_cast<int32_t*>(run->outputs[0].data) = chosen_token;
  return FLASHMEM_OK;
}

// Puts a true file, and its description, in the corpus.
int LLVMFuzzerInitialize(int* count, char*** arguments) {
  const std::string folder = std::getenv("FLASHMEM_FUZZ_TABLES");
  for (size_t i = 0; i < tables.size(); ++i) tables[i] = content_of(folder + "/" + kTableNames[i]);
  insist(flashmem_text_open(reinterpret_cast<flashmem_model*>(&tables), &fuzzed_text) == 0);
  const std::array<flashmem_template_value, 2> values = {
      {{"tone", FLASHMEM_VALUE_TEXT, 0, 0, "dry"}, {"think", FLASHMEM_VALUE_BOOLEAN, 1, 0, ""}}};
  const flashmem_conversation_options options{sizeof options, "Be.", values.data(), values.size()};
  flashmem_conversation*& chat = fuzzed_chat;
  insist(flashmem_conversation_create(fuzzed_text, &options, &chat) == FLASHMEM_OK);
  empty_path = folder + "/empty";
  insist(flashmem_conversation_save(chat, empty_path.c_str()) == FLASHMEM_OK);
  insist(make_call(chat, 2, 67) && make_call(chat, 12, 66) && make_call(chat, 12, 65));
  insist(flashmem_conversation_save(chat, (folder + "/saved").c_str()) == FLASHMEM_OK);
  const std::string file = content_of(folder + "/saved"), corpus = (*arguments)[*count - 1];
  const size_t size_bytes = flashmem::load_unaligned<FileHeader>(file.data()).description_bytes;
  const std::string calls = "\x0C\x45\x03\x20\x0D\x46\x02\x47\x0C\x48\x03\x08\xFC\x49\x03\x30";
  std::ofstream(corpus + "/file") << calls << 'F' << file;
  std::ofstream(corpus + "/turns") << calls << 'D' << file.substr(sizeof(FileHeader), size_bytes);
  saved_path = "/proc/self/fd/" + std::to_string(memfd_create("saved", 0));
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size <= kCallBytes) return 0;
  const std::string_view rest(reinterpret_cast<const char*>(data) + kCallBytes + 1,
                              size - kCallBytes - 1);
  std::ofstream(saved_path) << (data[kCallBytes] == 'F' ? std::string(rest) : file_around(rest));
  flashmem_conversation* chat = fuzzed_chat;
  insist(flashmem_conversation_restore(chat, empty_path.c_str()) == FLASHMEM_OK);
  const flashmem_status status = flashmem_conversation_restore(chat, saved_path.c_str());
  insist(status == FLASHMEM_OK || (status == FLASHMEM_BAD_PACKAGE && tokens_of(chat).empty()));
  for (size_t i = 0; i < kCallBytes; i += 2) {
    const bool rewound = make_call(chat, data[i], data[i + 1]) && data[i] % 4 == 3;
    // A forged turn need not have the length that it claims.
    insist(!rewound || status == FLASHMEM_OK || tokens_of(chat).size() == data[i + 1]);
  }
  return 0;
}

}  // extern "C"
