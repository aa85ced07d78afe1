#include "engine/kernel_cache.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#include "base/checksum.h"
#include "base/file.h"

namespace flashmem {
namespace {

// A binary's checksum, then a checksum of that, seeded with the kernel's key.
using Pointer = std::array<uint64_t, 2>;

Pointer make_pointer(uint64_t key, uint64_t binary_checksum) {
  return {binary_checksum, checksum(&binary_checksum, sizeof binary_checksum, key)};
}

Descriptor open_to_read(const std::string& path) {
  return Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
}

void make_folders(const std::string& dir) {
  for (size_t end = 0; end != std::string::npos;) {
    end = dir.find('/', end + 1);
    mkdir(dir.substr(0, end).c_str(), 0700);
  }
}

// A whole file, through the page cache. Empty if it cannot be mapped.
class Mapping {
 public:
  Mapping(const Descriptor& file, size_t size_bytes, int protection)
      : size_bytes_(size_bytes),
        base_(mmap(nullptr, size_bytes, protection, MAP_SHARED, file.get(), 0)) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (data()) munmap(base_, size_bytes_);
  }
  char* data() const { return base_ == MAP_FAILED ? nullptr : static_cast<char*>(base_); }
  std::string_view bytes() const { return {data(), data() ? size_bytes_ : 0}; }

 private:
  size_t size_bytes_;
  void* base_;
};

// A file that is filled in memory, and appears whole or not at all.
class NewFile {
 public:
  NewFile(const std::string& dir, size_t size_bytes)
      : temporary_(dir + "/XXXXXX"), file_(mkostemp(temporary_.data(), O_CLOEXEC)) {
    // With its blocks reserved, a full disk fails here and not as a signal while it is filled.
    if (file_ && posix_fallocate(file_.get(), 0, static_cast<off_t>(size_bytes)) == 0) {
      mapping_.emplace(file_, size_bytes, PROT_READ | PROT_WRITE);
    }
  }
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile() {
    if (file_ && !published_) unlink(temporary_.c_str());
  }
  // Null if the file could not be made.
  char* data() const { return mapping_ ? mapping_->data() : nullptr; }
  bool publish(const std::string& path) {
    return published_ = rename(temporary_.c_str(), path.c_str()) == 0;
  }

 private:
  std::string temporary_;
  Descriptor file_;
  std::optional<Mapping> mapping_;
  bool published_ = false;
};

}  // namespace

std::string kernel_cache_dir(const char* chosen) {
  if (chosen) return chosen;
  if (const char* dir = std::getenv("FLASHMEM_CACHE_DIR")) return dir;
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache && *cache) return std::string(cache) + "/flashmem";
  const char* home = std::getenv("HOME");
  return home && *home ? std::string(home) + "/.cache/flashmem" : "";
}

KernelCache::KernelCache(Device& device, const std::string& dir, std::string_view prelude,
                         Charge& scratch, uint64_t held_bytes)
    : device_(device),
      dir_(dir),
      seed_(checksum(prelude.data(), prelude.size())),
      held_bytes_(held_bytes),
      scratch_(scratch) {
  const flashmem_device_info& info = device.info();
  for (const char* text :
       {info.name, info.platform, info.driver, info.version, device.compiler_options()}) {
    seed_ = checksum(text, std::strlen(text), seed_);
  }
}

uint64_t KernelCache::key(const KernelCode& kernel) const {
  const uint64_t seed = checksum(kernel.is_arena.data(), kernel.is_arena.size(), seed_);
  return checksum(kernel.code.data(), kernel.code.size(), seed);
}

std::string KernelCache::path(uint64_t number, const char* suffix) const {
  std::array<char, 32> name{};
  std::snprintf(name.data(), name.size(), "/%016" PRIx64 ".%s", number, suffix);
  return dir_ + name.data();
}

std::optional<uint64_t> KernelCache::find(uint64_t key) const {
  if (dir_.empty()) return std::nullopt;
  const Descriptor file = open_to_read(path(key, "kernel"));
  Pointer pointer{};
  if (!file || read_fully(file.get(), pointer.data(), sizeof pointer, 0) != sizeof pointer ||
      pointer != make_pointer(key, pointer[0])) {
    return std::nullopt;
  }
  return pointer[0];
}

std::unique_ptr<Binary> KernelCache::load(uint64_t binary_checksum) {
  const Descriptor file = open_to_read(path(binary_checksum, "binary"));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) return nullptr;
  const auto size_bytes = static_cast<size_t>(status.st_size);
  const auto load_bytes = [&](std::string_view bytes) -> std::unique_ptr<Binary> {
    return checksum(bytes.data(), bytes.size()) == binary_checksum ? device_.load_binary(bytes)
                                                                   : nullptr;
  };
  // A read is preferred, because it reports a failing disk as an error and a mapping cannot.
  if (!scratch_.use(held_bytes_ + size_bytes)) {
    return load_bytes(Mapping(file, size_bytes, PROT_READ).bytes());
  }
  std::string bytes(size_bytes, '\0');
  read_fully(file.get(), bytes.data(), size_bytes, 0);  // The checksum catches a failure.
  return load_bytes(bytes);
}

void KernelCache::store(const Binary& binary, const std::vector<uint64_t>& keys) {
  if (dir_.empty()) return;
  try {
    const uint64_t size_bytes = binary.size_bytes();
    make_folders(dir_);
    NewFile file(dir_, size_bytes);
    if (!file.data()) return;
    binary.copy_to(file.data(), size_bytes);
    const uint64_t binary_checksum = checksum(file.data(), size_bytes);
    if (!file.publish(path(binary_checksum, "binary"))) return;
    for (const uint64_t key : keys) {
      const Pointer pointer = make_pointer(key, binary_checksum);
      NewFile link(dir_, sizeof pointer);
      if (!link.data()) return;
      std::memcpy(link.data(), pointer.data(), sizeof pointer);
      link.publish(path(key, "kernel"));
    }
  } catch (const Error&) {
    return;  // A driver need not offer binaries.
  }
}

}  // namespace flashmem
