#include "linked_package.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>

#include <memory>
#include <optional>
#include <vector>

namespace flashmem {
namespace {

struct Segment {
  uintptr_t address;
  uint64_t size_bytes;
  uint64_t file_offset;
};

struct Library {
  std::string path;
  std::vector<Segment> segments;
};

// The latest first.
std::vector<Library> loaded_libraries() {
  std::vector<Library> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* user) {
        Library library{info->dlpi_name ? info->dlpi_name : "", {}};
        for (size_t i = 0; i < info->dlpi_phnum; ++i) {
          const auto& header = info->dlpi_phdr[i];
          if (header.p_type != PT_LOAD) continue;
          library.segments.push_back(
              {info->dlpi_addr + header.p_vaddr, header.p_filesz, header.p_offset});
        }
        static_cast<std::vector<Library>*>(user)->push_back(std::move(library));
        return 0;
      },
      &libraries);
  return {libraries.rbegin(), libraries.rend()};
}

std::optional<uint64_t> file_offset_of(const std::string& symbol, const Library& library) {
  const std::unique_ptr<void, int (*)(void*)> handle(
      dlopen(library.path.c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose);
  const auto address =
      reinterpret_cast<uintptr_t>(handle ? dlsym(handle.get(), symbol.c_str()) : nullptr);
  for (const Segment& segment : library.segments) {
    if (address != 0 && address >= segment.address &&
        address - segment.address < segment.size_bytes) {
      return segment.file_offset + (address - segment.address);
    }
  }
  return std::nullopt;
}

}  // namespace

OpenPackage open_package_at(const PackageLink& link, const std::string& path, uint64_t offset) {
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string header(link.header.size(), '\0');
  const ssize_t count = pread(file.get(), header.data(), header.size(), static_cast<off_t>(offset));
  if (count != static_cast<ssize_t>(header.size()) || header != link.header) return {};
  return {std::move(file), offset};
}

OpenPackage find_package(const PackageLink& link) {
  const std::string side_name = link.side_file.substr(link.side_file.rfind('/') + 1);
  for (const Library& library : loaded_libraries()) {
    const auto offset = file_offset_of(link.symbol, library);
    if (!offset) continue;
    const std::string folder = library.path.substr(0, library.path.rfind('/') + 1);
    OpenPackage found = side_name.empty() ? open_package_at(link, library.path, *offset)
                                          : open_package_at(link, folder + side_name, 0);
    if (found.file) return found;
  }
  if (side_name.empty()) {
    refuse(
        "this library's weights cannot be read from its file: it is damaged, was replaced after "
        "this process loaded it, or hides the symbol " +
        link.symbol + "; export it again, and load it in a new process");
  }
  // A virtual machine made straight from an executable runs a library in a temporary folder.
  OpenPackage found = open_package_at(link, link.side_file, 0);
  if (!found.file) {
    refuse("this library's weights are in " + side_name +
           ", which is missing or belongs to another build; put the one that was written with it "
           "in the library's folder");
  }
  return found;
}

}  // namespace flashmem
