// The checks that lie behind the program in its own file. docs/format.md describes them.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "handles.h"

namespace doctor {

struct Check {
  std::string name, kernels, needs;
  double tolerance = 0;
  uint64_t size_bytes = 0;
  std::string runs;
};

class Suite {
 public:
  explicit Suite(const std::string& path);
  const std::vector<Check>& checks() const { return checks_; }
  // The release and the target that they were made by and for.
  const std::string& about() const { return about_; }
  void write_package(const Check& check, std::ostream& to) const;

 private:
  std::string blocks_, about_;
  std::vector<Check> checks_;
};

// Runs a check's package on its inputs, and fails with the first value that is wrong.
void run_check(flashmem_model* model, const Check& check);

}  // namespace doctor
