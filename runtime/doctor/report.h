// What the doctor finds, as text that can be pasted into a bug, or as JSON.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace doctor {

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));

enum class Verdict { kNote, kOk, kSkipped, kFailed };

struct Finding {
  Verdict verdict;
  std::string detail;
};

class Report {
 public:
  explicit Report(bool as_json) : as_json_(as_json) {}

  // The lines that follow belong to it.
  void section(const std::string& name);
  // Prints the subject before it calls `find`, so that a driver's crash is seen to be there. What
  // that throws is a failure.
  void add(const std::string& subject, const std::function<Finding()>& find);
  void note(const std::string& subject, const std::string& detail);
  // Prints the end, and returns whether nothing has failed.
  bool finish();
  const std::string& text() const { return text_; }

 private:
  void print(const std::string& text);

  bool as_json_;
  std::string section_, text_, json_;
  std::vector<std::string> failures_;
};

}  // namespace doctor
