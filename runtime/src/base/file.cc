#include "base/file.h"

#include <algorithm>
#include <cerrno>

namespace flashmem {

int64_t read_fully(int descriptor, void* to, uint64_t size_bytes, uint64_t offset) {
  uint64_t done = 0;
  while (done < size_bytes) {
    const ssize_t count = pread(descriptor, static_cast<char*>(to) + done, size_bytes - done,
                                static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count > 0) {
      done += static_cast<uint64_t>(count);
    } else if (errno != EINTR) {
      return -1;
    }
  }
  return static_cast<int64_t>(done);
}

}  // namespace flashmem
