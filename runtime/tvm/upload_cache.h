// Files that outlive an RPC session, whose own folder the server deletes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "../bindings/refuse.h"
#include "../src/base/file.h"

namespace flashmem {

// A folder of files named by their content, from which the least recently used are removed.
//
// Several servers may share the folder. A file has its name only once it is complete, and a shared
// lock protects every file that a live session has found or is writing. One thread uses an object.
class UploadCache {
 public:
  explicit UploadCache(uint64_t capacity_bytes);

  std::string path(const std::string& name) const;
  // Whether the file is here. If so, it stays for as long as this object lives.
  bool claim(const std::string& name, uint64_t size_bytes);
  // Makes room for a file, which `append` fills and `finish` publishes and claims.
  void begin(const std::string& name, uint64_t size_bytes);
  void append(std::string_view piece);
  void finish();
  void remove(const std::string& name) const;
  void drop_from_page_cache(const std::string& name) const;

 private:
  Descriptor lock_folder() const;
  void make_room(uint64_t size_bytes) const;

  std::string folder_;
  uint64_t capacity_bytes_;
  std::vector<Descriptor> claimed_;

  Descriptor partial_;
  std::string partial_path_;
  std::string final_path_;
  uint64_t missing_bytes_ = 0;
};

}  // namespace flashmem
