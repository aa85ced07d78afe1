#include "saving.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cinttypes>
#include <climits>
#include <cstdlib>

#include "base/checksum.h"
#include "base/file.h"
#include "utf8.h"

namespace flashmem::text {
namespace {

constexpr std::array<char, 8> kMagic = {'F', 'M', 'E', 'M', 'C', 'H', 'A', 'T'};
constexpr uint64_t kFileVersion = 1;

struct FileHeader {
  std::array<char, 8> magic;
  uint64_t version;
  uint64_t identity;
  uint64_t description_bytes;
  uint64_t description_checksum;
  uint64_t cache_bytes;
  uint64_t cache_checksum;
  uint64_t own_checksum;  // Of the fields above.

  uint64_t summed() const { return checksum(this, offsetof(FileHeader, own_checksum)); }
};

[[noreturn]] void refuse(const char* path, const char* why) {
  fail(FLASHMEM_BAD_PACKAGE, "%s is damaged: %s; restore another file, or go on without it", path,
       why);
}

[[noreturn]] void cannot(const char* verb, const char* path, const char* why = nullptr) {
  fail(FLASHMEM_IO_ERROR, "cannot %s %s: %s; check the path, its permissions and the free space",
       verb, path, why ? why : std::strerror(errno));
}

struct FieldWriter {
  template <typename T>
  void word(T value) {
    static_assert(sizeof value == 8);
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <typename Sequence>
  void sequence(const Sequence& items) {
    word<uint64_t>(items.size());
    bytes.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof items[0]);
  }

  std::string bytes;
};

struct FieldReader {
  std::string_view take(uint64_t size_bytes) {
    if (size_bytes > rest.size()) refuse(path, "a field runs past its end");
    const std::string_view taken = rest.substr(0, size_bytes);
    rest.remove_prefix(size_bytes);
    return taken;
  }
  template <typename T>
  T word() {
    return load_unaligned<T>(take(8).data());
  }
  uint64_t at_most(uint64_t most) {
    const auto value = word<uint64_t>();
    if (value > most) refuse(path, "a number is out of range");
    return value;
  }
  std::string text() {
    const std::string_view bytes = take(word<uint64_t>());
    if (!is_utf8(bytes)) refuse(path, "a text is not UTF-8");
    return std::string(bytes);
  }
  Ids ids() {
    const std::string_view bytes = take(at_most(layout.max_length) * sizeof(int32_t));
    Ids ids(bytes.size() / sizeof(int32_t));
    for (size_t i = 0; i < ids.size(); ++i) {
      const auto id = load_unaligned<uint32_t>(bytes.data() + i * sizeof(int32_t));
      if (id >= layout.vocabulary) refuse(path, "a token is outside the vocabulary");
      ids[i] = static_cast<int32_t>(id);
    }
    return ids;
  }

  std::string_view rest;
  const Layout& layout;
  const char* path;
};

void write_value(FieldWriter& out, const TemplateValue& each) {
  out.sequence(each.name);
  out.word<uint64_t>(each.value.index());
  if (const auto* value = std::get_if<bool>(&each.value)) out.word<uint64_t>(*value);
  if (const auto* value = std::get_if<int64_t>(&each.value)) out.word(*value);
  if (const auto* value = std::get_if<double>(&each.value)) out.word(*value);
  if (const auto* value = std::get_if<std::string>(&each.value)) out.sequence(*value);
}

TemplateValue read_value(FieldReader& in) {
  TemplateValue each{in.text(), {}};
  const uint64_t type = in.at_most(4);
  if (type == 1) each.value = in.at_most(1) != 0;
  if (type == 2) each.value = in.word<int64_t>();
  if (type == 3) each.value = in.word<double>();
  if (type == 4) each.value = in.text();
  return each;
}

// The most history that a conversation can have: the last reply may come on top of its room.
uint64_t most_history_bytes(const Layout& layout) {
  return Room(layout).history_bytes + sizeof(int32_t) * layout.max_length;
}

// A part of a span of the cache, or if there is no span, of the experts' heat.
struct Block {
  void read(const Language& language, Cache& cache, void* to) const {
    if (span) return cache.read(*span, offset, to, size_bytes);
    check(flashmem_model_get_heat(language.model, offset / sizeof(float),
                                  size_bytes / sizeof(float), static_cast<float*>(to)));
  }
  void write(const Language& language, Cache& cache, const void* from) const {
    if (span) return cache.write(*span, offset, from, size_bytes);
    check(flashmem_model_set_heat(language.model, offset / sizeof(float),
                                  size_bytes / sizeof(float), static_cast<const float*>(from)));
  }

  const Span* span;
  uint64_t offset;
  uint64_t size_bytes;
};

// In the file's order.
template <typename Visit>
void for_each_block(const Language& language, Cache::Progress progress, Visit visit) {
  const auto cut = [&](const Span* span, uint64_t size_bytes) {
    for (uint64_t offset = 0; offset < size_bytes; offset += kBlockBytes) {
      visit(Block{span, offset, std::min<uint64_t>(kBlockBytes, size_bytes - offset)});
    }
  };
  cut(nullptr, language.expert_pages * sizeof(float));
  for (const Span& span : language.layout.spans) cut(&span, span.live_bytes(progress.length));
  if (!progress.is_encoded || !language.layout.encoder) return;
  for (const Span& span : language.layout.encoder->spans) cut(&span, span.token_bytes);
}

// A file that takes the place of `path` when it is whole, and else disappears.
class NewFile {
 public:
  explicit NewFile(const char* path) : path_(path), target_(path) {
    std::array<char, PATH_MAX> real{};
    if (realpath(path, real.data())) target_ = real.data();  // A link stays a link.
    struct stat old {};
    const bool exists = stat(target_.c_str(), &old) == 0;
    if (exists && !S_ISREG(old.st_mode)) cannot("write", path, "it is not a regular file");
    temporary_ = target_.substr(0, target_.rfind('/') + 1) + ".flashmem-XXXXXX";
    file_ = Descriptor(mkostemp(temporary_.data(), O_CLOEXEC));
    if (!file_) cannot("write", path);
    if (exists) fchmod(file_.get(), old.st_mode & 0777);
  }
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile() {
    if (file_) unlink(temporary_.c_str());
  }

  void write(const void* data, uint64_t size_bytes, uint64_t offset) {
    for (uint64_t done = 0; done < size_bytes;) {
      const ssize_t count = pwrite(file_.get(), static_cast<const char*>(data) + done,
                                   size_bytes - done, offset + done);
      if (count < 0 && errno != EINTR) cannot("write", path_);
      done += std::max<ssize_t>(count, 0);
    }
  }

  void commit() {
    if (fsync(file_.get()) != 0 || rename(temporary_.c_str(), target_.c_str()) != 0) {
      cannot("write", path_);
    }
    file_ = Descriptor();
  }

 private:
  const char* path_;
  std::string target_, temporary_;
  Descriptor file_;
};

class SavedFile {
 public:
  // Opening a pipe would otherwise wait for a writer.
  explicit SavedFile(const char* path)
      : path_(path), file_(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat status {};
    if (!file_ || fstat(file_.get(), &status) != 0) cannot("read", path);
    if (!S_ISREG(status.st_mode)) cannot("read", path, "it is not a regular file");
    size_bytes_ = status.st_size;
  }

  void read(void* to, uint64_t size_bytes, uint64_t offset) const {
    const int64_t count = read_fully(file_.get(), to, size_bytes, offset);
    if (count < 0) cannot("read", path_);
    if (static_cast<uint64_t>(count) < size_bytes) refuse(path_, "it is truncated");
  }

  FileHeader read_header(uint64_t identity) const {
    FileHeader header{kMagic, 0, 0, 0, 0, 0, 0, 0};
    read(&header, std::min<uint64_t>(size_bytes_, sizeof header), 0);
    if (header.magic != kMagic) {
      fail(FLASHMEM_BAD_PACKAGE, "%s is not a saved conversation; give a file that `save` wrote",
           path_);
    }
    if (size_bytes_ < sizeof header) refuse(path_, "it is truncated");
    if (header.own_checksum != header.summed()) refuse(path_, "its header's checksum is wrong");
    if (header.version != kFileVersion) {
      fail(FLASHMEM_BAD_PACKAGE,
           "%s has version %" PRIu64 ", and this library reads %" PRIu64 "; update the library",
           path_, header.version, kFileVersion);
    }
    if (header.identity != identity) {
      fail(FLASHMEM_BAD_PACKAGE,
           "%s was saved with another package; restore it with that one, or go on without it",
           path_);
    }
    const uint64_t rest = size_bytes_ - sizeof header;
    if (header.description_bytes > rest || header.cache_bytes > rest - header.description_bytes) {
      refuse(path_, "it is truncated");
    }
    if (header.description_bytes + header.cache_bytes < rest) refuse(path_, "it is too long");
    return header;
  }

 private:
  const char* path_;
  Descriptor file_;
  uint64_t size_bytes_ = 0;
};

}  // namespace

std::string describe(const Transcript& transcript, Cache::Progress progress) {
  FieldWriter out;
  out.sequence(transcript.ids);
  out.word<uint64_t>(progress.length);
  for (const bool flag : {progress.has_logits, progress.is_switched, transcript.is_open,
                          transcript.system.has_value()}) {
    out.word<uint64_t>(flag);
  }
  if (transcript.system) out.sequence(*transcript.system);
  out.word<uint64_t>(transcript.values.size());
  for (const TemplateValue& each : transcript.values) write_value(out, each);
  out.sequence(transcript.lead);
  out.word<uint64_t>(transcript.turns.size());
  for (const Turn& turn : transcript.turns) {
    out.sequence(turn.user);
    out.sequence(turn.reply);
    out.word(turn.prompt_length);
    out.word(turn.time);
  }
  if (progress.is_encoded) out.word<uint64_t>(1);
  return std::move(out.bytes);
}

Saved parse_description(std::string_view bytes, const Layout& layout, const char* path) {
  FieldReader in{bytes, layout, path};
  const uint64_t most_bytes = most_history_bytes(layout);
  Saved saved{};
  Transcript& transcript = saved.transcript;
  transcript.ids = in.ids();
  saved.progress = {static_cast<size_t>(in.at_most(transcript.ids.size())), in.at_most(1) != 0,
                    in.at_most(1) != 0, false};
  transcript.is_open = in.at_most(1) != 0;
  if (in.at_most(1) != 0) transcript.system = in.text();
  transcript.values.resize(in.at_most(most_bytes / sizeof(TemplateValue)));
  for (TemplateValue& each : transcript.values) each = read_value(in);
  transcript.lead = in.ids();
  transcript.turns.resize(in.at_most(most_bytes / sizeof(Turn)));
  for (Turn& turn : transcript.turns) {
    turn = {in.text(), in.ids(), in.at_most(layout.max_length), in.word<int64_t>()};
    if (turn.prompt_length > 0 && turn.reply.size() > layout.max_length - turn.prompt_length) {
      refuse(path, "a turn is longer than the cache");
    }
  }
  if (transcript.is_open && !transcript.turns.empty() &&
      transcript.turns.back().prompt_length - 1 >= transcript.ids.size()) {
    refuse(path, "its last reply begins outside its tokens");
  }
  if (layout.encoder && !in.rest.empty()) saved.progress.is_encoded = in.word<uint64_t>() != 0;
  if (!in.rest.empty() || transcript.history_bytes(0) > most_bytes) refuse(path, "it is too long");
  return saved;
}

void save(const char* path, const Language& language, const Transcript& transcript, Cache& cache,
          void* scratch) {
  NewFile file(path);
  FileHeader header{kMagic, kFileVersion, language.identity, 0, 0, 0, 0, 0};
  {
    const auto work_room = language.take_work_room();
    const std::string description = describe(transcript, cache.progress());
    header.description_bytes = description.size();
    header.description_checksum = checksum(description.data(), description.size());
    file.write(description.data(), description.size(), sizeof header);
  }
  for_each_block(language, cache.progress(), [&](const Block& block) {
    block.read(language, cache, scratch);
    header.cache_checksum = checksum(scratch, block.size_bytes, header.cache_checksum);
    file.write(scratch, block.size_bytes,
               sizeof header + header.description_bytes + header.cache_bytes);
    header.cache_bytes += block.size_bytes;
  });
  header.own_checksum = header.summed();
  file.write(&header, sizeof header, 0);
  file.commit();
}

void restore(const char* path, const Language& language, Transcript& transcript, Cache& cache,
             void* scratch) {
  const Layout& layout = language.layout;
  const SavedFile file(path);
  const FileHeader header = file.read_header(language.identity);
  if (header.description_bytes > most_history_bytes(layout) + 8 * layout.max_length + 256) {
    refuse(path, "its turns are too long");
  }
  const auto work_room = language.take_work_room();
  std::string description(header.description_bytes, '\0');
  file.read(description.data(), description.size(), sizeof header);
  if (checksum(description.data(), description.size()) != header.description_checksum) {
    refuse(path, "the checksum of its turns is wrong");
  }
  Saved saved = parse_description(description, layout, path);
  saved.transcript.ids.reserve(layout.max_length);

  // The cache is too large to hold, so it is read once to check it and once to use it.
  for (const bool writes : {false, true}) {
    uint64_t done_bytes = 0, sum = 0;
    for_each_block(language, saved.progress, [&](const Block& block) {
      file.read(scratch, block.size_bytes, sizeof header + description.size() + done_bytes);
      sum = checksum(scratch, block.size_bytes, sum);
      done_bytes += block.size_bytes;
      if (writes) block.write(language, cache, scratch);
    });
    if (done_bytes != header.cache_bytes || sum != header.cache_checksum) {
      refuse(path, "the checksum of its cache is wrong");
    }
  }
  transcript = std::move(saved.transcript);
  cache.adopt(transcript.ids, saved.progress);
}

}  // namespace flashmem::text
