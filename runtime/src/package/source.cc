#include "package/source.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cinttypes>
#include <cstring>

#include "base/error.h"

namespace flashmem {
namespace {

class MemorySource final : public Source {
 public:
  explicit MemorySource(const flashmem_source& where)
      : Source(where.path ? where.path : "the package in memory", where.length),
        bytes_(static_cast<const uint8_t*>(where.memory)) {}

  void read(uint64_t offset, uint64_t size_bytes, uint8_t* to) const override {
    std::copy_n(bytes_ + offset, size_bytes, to);
  }

 private:
  const uint8_t* bytes_;
};

// Tells which parts of a file are in the page cache, through a mapping that is never touched.
class CacheView {
 public:
  CacheView(int descriptor, uint64_t file_bytes)
      : size_bytes_(round_up(file_bytes, kPastEndBytes) + kPastEndBytes),
        base_(mmap(nullptr, size_bytes_, PROT_READ, MAP_SHARED, descriptor, 0)) {
    // For a file that we could not write, Linux calls every page cached, even past the end.
    truthful_ = base_ != MAP_FAILED && !resident(size_bytes_ - 1, 1);
  }
  CacheView(const CacheView&) = delete;
  CacheView& operator=(const CacheView&) = delete;
  ~CacheView() {
    if (base_ != MAP_FAILED) munmap(base_, size_bytes_);
  }

  bool holds(uint64_t offset, uint64_t size_bytes) const {
    return truthful_ && resident(offset, size_bytes);
  }

  // Judged by a sample, since asking about every page of a large file takes milliseconds.
  bool holds_most(uint64_t offset, uint64_t size_bytes) const {
    constexpr uint64_t kSamples = 32;
    uint64_t held = 0;
    for (uint64_t at = 0; at < kSamples; ++at) {
      held += holds(offset + size_bytes / kSamples * at, 1) ? 1 : 0;
    }
    return held >= kSamples * 3 / 4;
  }

 private:
  static constexpr uint64_t kPastEndBytes = 4 << 20;  // Beyond any huge page of the cache.

  bool resident(uint64_t offset, uint64_t size_bytes) const {
    const auto page_bytes = static_cast<uint64_t>(getpagesize());
    const uint64_t end = round_up(offset + size_bytes, page_bytes);
    std::array<unsigned char, 256> flags{};
    for (uint64_t at = offset - offset % page_bytes; at < end; at += flags.size() * page_bytes) {
      const uint64_t pages = std::min<uint64_t>(flags.size(), (end - at) / page_bytes);
      if (mincore(static_cast<char*>(base_) + at, pages * page_bytes, flags.data()) != 0 ||
          !std::all_of(flags.data(), flags.data() + pages, [](int flag) { return flag & 1; })) {
        return false;
      }
    }
    return true;
  }

  uint64_t size_bytes_;
  void* base_;
  bool truthful_ = false;
};

// The same file, even if its path now names another, with flags of its own.
Descriptor reopen(int descriptor, int flags) {
  const std::string path = "/proc/self/fd/" + std::to_string(descriptor);
  return Descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC | flags));
}

class FileSource final : public Source {
 public:
  FileSource(std::string name, Descriptor file, uint64_t start, uint64_t length,
             uint64_t file_bytes, uint32_t mode)
      : Source(std::move(name), length), file_(std::move(file)), start_(start), mode_(mode) {
    if (mode == FLASHMEM_READ_BUFFERED) return;
    posix_fadvise(file_.get(), 0, 0, POSIX_FADV_RANDOM);  // Read-ahead would fill the page cache.
    direct_ = reopen(file_.get(), O_DIRECT);
    direct_works_ = static_cast<bool>(direct_);
    if (direct_) posix_fadvise(direct_.get(), 0, 0, POSIX_FADV_RANDOM);
    // A file system that only pretends, as under fs-verity, takes a read that is not aligned.
    uint8_t byte = 0;
    may_pretend_ = direct_ && pread(direct_.get(), &byte, 1, static_cast<off_t>(start + 1)) >= 0;
    if (mode != FLASHMEM_READ_AUTO) return;
    // Where another reader's read-ahead stopped, a read of ours sets it going again, whatever we
    // advise, and would follow it through the whole file. So a partly cached package is read
    // direct.
    cache_ = std::make_unique<CacheView>(file_.get(), file_bytes);
    if (!cache_->holds_most(start, length)) cache_.reset();
  }

  flashmem_read_route route() const override { return route_; }

  void read(uint64_t offset, uint64_t size_bytes, uint8_t* to) const override {
    check(read_fully(file_.get(), to, size_bytes, start_ + offset), size_bytes);
  }

  void expect(uint64_t offset, uint64_t size_bytes) const override {
    posix_fadvise(file_.get(), static_cast<off_t>(start_ + offset), static_cast<off_t>(size_bytes),
                  POSIX_FADV_WILLNEED);
  }

  const uint8_t* stream(uint64_t offset, uint64_t size_bytes, uint8_t* buffer) const override {
    if (is_buffered(offset, size_bytes)) return Source::stream(offset, size_bytes, buffer);
    if (const uint8_t* data = read_direct(offset, size_bytes, buffer)) return data;
    read_and_drop(offset, size_bytes, buffer);
    return buffer;
  }

  void stream_to(uint64_t offset, uint64_t size_bytes, uint8_t* to,
                 uint8_t* buffer) const override {
    if (is_buffered(offset, size_bytes)) return read(offset, size_bytes, to);
    const bool aligned = ((start_ + offset) | reinterpret_cast<uintptr_t>(to)) % kBlockBytes == 0;
    uint64_t done = aligned ? size_bytes - size_bytes % kBlockBytes : 0;
    if (done != 0 && !read_direct(offset, done, to)) done = 0;
    if (done == size_bytes) return;
    if (const uint8_t* data = read_direct(offset + done, size_bytes - done, buffer)) {
      std::copy_n(data, size_bytes - done, to + done);
    } else {
      read_and_drop(offset + done, size_bytes - done, to + done);
    }
  }

 private:
  bool is_buffered(uint64_t offset, uint64_t size_bytes) const {
    const bool is_so =
        mode_ == FLASHMEM_READ_BUFFERED || (cache_ && cache_->holds(start_ + offset, size_bytes));
    if (is_so) route_ = FLASHMEM_READ_ROUTE_CACHED;
    return is_so;
  }

  // Reads the whole blocks around a range. Returns where the range starts, or null if direct reads
  // do not work.
  const uint8_t* read_direct(uint64_t offset, uint64_t size_bytes, uint8_t* blocks) const {
    if (!direct_works_) return nullptr;
    const uint64_t lead = (start_ + offset) % kBlockBytes;
    const int64_t count = read_fully(
        direct_.get(), blocks, round_up(lead + size_bytes, kBlockBytes), start_ + offset - lead);
    // A file system may accept O_DIRECT and refuse the read, and so may a driver's memory.
    if (count < 0 && (errno == EINVAL || errno == EFAULT)) {
      direct_works_ = false;
      return nullptr;
    }
    check(count, lead + size_bytes);
    if (may_pretend_) {
      drop(offset, size_bytes);
    } else {
      route_ = FLASHMEM_READ_ROUTE_DIRECT;
    }
    return blocks + lead;
  }

  void read_and_drop(uint64_t offset, uint64_t size_bytes, uint8_t* to) const {
    read(offset, size_bytes, to);
    drop(offset, size_bytes);
  }

  // Linux drops only the pages that lie wholly inside the range, and a phone's may be 16 KiB.
  void drop(uint64_t offset, uint64_t size_bytes) const {
    route_ = FLASHMEM_READ_ROUTE_DROPPED;
    const auto page_bytes = static_cast<uint64_t>(getpagesize());
    const uint64_t lead = (start_ + offset) % page_bytes;
    posix_fadvise(file_.get(), static_cast<off_t>(start_ + offset - lead),
                  static_cast<off_t>(round_up(lead + size_bytes, page_bytes)), POSIX_FADV_DONTNEED);
  }

  void check(int64_t count, uint64_t wanted) const {
    if (count < 0) {
      fail(FLASHMEM_IO_ERROR, "cannot read %s: %s; check the storage that holds it", name(),
           std::strerror(errno));
    }
    if (static_cast<uint64_t>(count) < wanted) {
      fail(FLASHMEM_BAD_PACKAGE, "%s was truncated while in use; restore it and load it again",
           name());
    }
  }

  Descriptor file_;
  Descriptor direct_;
  std::unique_ptr<CacheView> cache_;
  uint64_t start_;
  uint32_t mode_;
  bool may_pretend_ = false;
  mutable std::atomic<bool> direct_works_{false};
  mutable std::atomic<flashmem_read_route> route_{FLASHMEM_READ_ROUTE_NONE};
};

}  // namespace

std::unique_ptr<Source> Source::open(const flashmem_source& where) {
  if (where.memory) return std::make_unique<MemorySource>(where);
  if (where.read_mode > FLASHMEM_READ_DIRECT) {
    fail(FLASHMEM_INVALID_ARGUMENT, "%u is not a flashmem_read_mode", where.read_mode);
  }
  std::string name = where.path ? where.path : "descriptor " + std::to_string(where.descriptor);
  // O_NONBLOCK keeps a named pipe from hanging the open, and means nothing to a regular file.
  Descriptor file = where.path ? Descriptor(::open(where.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK))
                               : reopen(where.descriptor, O_NONBLOCK);
  if (!file && !where.path) file = Descriptor(fcntl(where.descriptor, F_DUPFD_CLOEXEC, 0));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) {
    fail(FLASHMEM_IO_ERROR, "cannot open %s: %s; check the path", name.c_str(),
         std::strerror(errno));
  }
  if (!S_ISREG(status.st_mode)) {
    fail(FLASHMEM_IO_ERROR, "%s is not a regular file; give a .fmem package", name.c_str());
  }
  const auto file_bytes = static_cast<uint64_t>(status.st_size);
  if (where.offset > file_bytes || where.length > file_bytes - where.offset) {
    fail(FLASHMEM_INVALID_ARGUMENT,
         "%s has %" PRIu64 " bytes, too few for offset %" PRIu64 " and length %" PRIu64
         "; check both",
         name.c_str(), file_bytes, where.offset, where.length);
  }
  const uint64_t length = where.length != 0 ? where.length : file_bytes - where.offset;
  return std::make_unique<FileSource>(std::move(name), std::move(file), where.offset, length,
                                      file_bytes, where.read_mode);
}

}  // namespace flashmem
