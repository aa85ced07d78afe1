// The part of a page that one reader reads and checks at a time.
#pragma once

#include "base/checksum.h"
#include "memory/model.h"

namespace flashmem {

class Chunk {
 public:
  Chunk(Model& owner, uint32_t page_number, uint32_t number)
      : model(owner), page(page_number), number_(number) {}

  uint64_t offset_bytes() const { return number_ * program().chunk_bytes; }  // In its page.
  uint64_t size_bytes() const {
    return std::min(program().chunk_bytes, record().size_bytes - offset_bytes());
  }
  bool is_last() const { return number_ + 1 == record().checksums.size(); }

  // Returns where it lies, in or near `staging`.
  const uint8_t* read(uint8_t* staging) const {
    return checked(model.source->stream(file_offset(), size_bytes(), staging));
  }
  void read_to(uint8_t* to, uint8_t* staging) const {
    model.source->stream_to(file_offset(), size_bytes(), to, staging);
    checked(to);
  }

  Model& model;
  const uint32_t page;

 private:
  const Program& program() const { return model.package.program; }
  const Page& record() const { return program().pages[page]; }
  uint64_t file_offset() const { return record().file_offset + offset_bytes(); }

  const uint8_t* checked(const uint8_t* data) const {
    if (checksum(data, size_bytes()) != record().checksums[number_]) {
      fail_damaged(model.source->name(), "a page fails its checksum at offset", file_offset());
    }
    return data;
  }

  const uint32_t number_;
};

}  // namespace flashmem
