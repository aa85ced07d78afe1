#include "upload_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <system_error>
#include <tuple>

namespace flashmem {
namespace {

// Tuning sends thousands of small packages, and every upload lists the folder.
constexpr size_t kMaxFiles = 256;
constexpr std::string_view kPartialPrefix = "partial-";

[[noreturn]] void refuse_io(const std::string& action, const std::string& path) {
  const std::string cause = std::generic_category().message(errno);
  refuse("the RPC server cannot " + action + " " + path + ": " + cause +
         "; start it with FLASHMEM_CACHE_DIR set to a writable folder that has room");
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string cache_folder() {
  if (auto dir = environment("FLASHMEM_CACHE_DIR"); !dir.empty()) return dir + "/uploads";
  if (auto dir = environment("XDG_CACHE_HOME"); !dir.empty()) return dir + "/flashmem/uploads";
  return environment("HOME") + "/.cache/flashmem/uploads";
}

struct Stored {
  bool complete;
  int64_t used_ns;
  uint64_t size_bytes;
  std::string path;
};

// In the order of removal: what a dead session left unfinished, then the least recently used.
std::vector<Stored> list_files(const std::string& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  if (!listing) refuse_io("list", folder);
  std::vector<Stored> files;
  while (const dirent* entry = readdir(listing.get())) {
    const std::string name = entry->d_name;
    struct stat status {};
    if (fstatat(dirfd(listing.get()), name.c_str(), &status, 0) != 0 || !S_ISREG(status.st_mode)) {
      continue;
    }
    files.push_back({name.rfind(kPartialPrefix, 0) != 0,
                     int64_t{status.st_mtim.tv_sec} * 1'000'000'000 + status.st_mtim.tv_nsec,
                     static_cast<uint64_t>(status.st_size), (folder + "/").append(name)});
  }
  std::sort(files.begin(), files.end(), [](const Stored& a, const Stored& b) {
    return std::tie(a.complete, a.used_ns) < std::tie(b.complete, b.used_ns);
  });
  return files;
}

bool remove_unless_claimed(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return file && flock(file.get(), LOCK_EX | LOCK_NB) == 0 && unlink(path.c_str()) == 0;
}

}  // namespace

UploadCache::UploadCache(uint64_t capacity_bytes)
    : folder_(cache_folder()), capacity_bytes_(capacity_bytes) {
  for (size_t end = 0; end != std::string::npos;) {
    end = folder_.find('/', end + 1);
    mkdir(folder_.substr(0, end).c_str(), 0700);
  }
}

std::string UploadCache::path(const std::string& name) const {
  if (name.empty() || name.front() == '.' || name.find('/') != std::string::npos) {
    refuse("'" + name + "' is not a plain file name; name an upload by its content");
  }
  return folder_ + "/" + name;
}

Descriptor UploadCache::lock_folder() const {
  Descriptor folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder || flock(folder.get(), LOCK_EX) != 0) refuse_io("open", folder_);
  return folder;
}

bool UploadCache::claim(const std::string& name, uint64_t size_bytes) {
  const Descriptor lock = lock_folder();
  Descriptor file(open(path(name).c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0 ||
      static_cast<uint64_t>(status.st_size) != size_bytes || flock(file.get(), LOCK_SH) != 0) {
    return false;
  }
  futimens(file.get(), nullptr);
  claimed_.push_back(std::move(file));
  return true;
}

void UploadCache::make_room(uint64_t size_bytes) const {
  const std::vector<Stored> files = list_files(folder_);
  size_t count = files.size() + 1;
  uint64_t total_bytes = size_bytes;
  for (const Stored& file : files) total_bytes += file.size_bytes;
  if (size_bytes <= capacity_bytes_) {
    for (const Stored& file : files) {
      if (file.complete && total_bytes <= capacity_bytes_ && count <= kMaxFiles) break;
      if (!remove_unless_claimed(file.path)) continue;
      total_bytes -= file.size_bytes;
      --count;
    }
  }
  if (total_bytes > capacity_bytes_) {
    refuse("a file of " + std::to_string(size_bytes) +
           " bytes does not fit the device's cache of " + std::to_string(capacity_bytes_) +
           " bytes beside the files in use; raise the pool's cache_size");
  }
}

void UploadCache::begin(const std::string& name, uint64_t size_bytes) {
  final_path_ = path(name);
  partial_ = Descriptor();
  const Descriptor lock = lock_folder();
  make_room(size_bytes);
  partial_path_ = path(std::string(kPartialPrefix) + "XXXXXX");
  Descriptor file(mkostemp(partial_path_.data(), O_CLOEXEC));
  // It has its whole size at once, so that other sessions count it.
  if (!file || flock(file.get(), LOCK_SH) != 0 ||
      ftruncate(file.get(), static_cast<off_t>(size_bytes)) != 0) {
    refuse_io("create", partial_path_);
  }
  partial_ = std::move(file);
  missing_bytes_ = size_bytes;
}

void UploadCache::append(std::string_view piece) {
  if (piece.size() > missing_bytes_) refuse("an upload is longer than announced; send it again");
  while (!piece.empty()) {
    const ssize_t written = write(partial_.get(), piece.data(), piece.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) refuse_io("write", partial_path_);
    piece.remove_prefix(static_cast<size_t>(written));
    missing_bytes_ -= static_cast<uint64_t>(written);
  }
}

void UploadCache::finish() {
  if (!partial_ || missing_bytes_ != 0) refuse("an upload is incomplete; send it again");
  if (fdatasync(partial_.get()) != 0) refuse_io("write", partial_path_);
  const Descriptor lock = lock_folder();
  if (std::rename(partial_path_.c_str(), final_path_.c_str()) != 0) refuse_io("write", final_path_);
  claimed_.push_back(std::move(partial_));
}

void UploadCache::remove(const std::string& name) const { unlink(path(name).c_str()); }

void UploadCache::drop_from_page_cache(const std::string& name) const {
  const Descriptor file(open(path(name).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) refuse_io("open", path(name));
  errno = posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  if (errno != 0) refuse_io("evict", path(name));
}

}  // namespace flashmem
