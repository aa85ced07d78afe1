#include "report.h"

#include <array>
#include <cstdarg>
#include <cstdio>

namespace doctor {
namespace {

std::string quoted(const std::string& text) {
  std::string result = "\"";
  for (const unsigned char letter : text) {
    const bool is_plain = letter >= ' ' && letter != '"' && letter != '\\';
    result += is_plain ? std::string(1, static_cast<char>(letter)) : format("\\u%04x", letter);
  }
  return result + '"';
}

}  // namespace

std::string format(const char* pattern, ...) {
  std::array<char, 1024> text{};
  va_list arguments;
  va_start(arguments, pattern);
  std::vsnprintf(text.data(), text.size(), pattern, arguments);
  va_end(arguments);
  return text.data();
}

void Report::print(const std::string& text) {
  text_ += text;
  if (as_json_) return;
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

void Report::section(const std::string& name) {
  print((text_.empty() ? "" : "\n") + (section_ = name) + "\n");
}

void Report::add(const std::string& subject, const std::function<Finding()>& find) {
  constexpr std::array<const char*, 4> kNames{"note", "ok", "skipped", "FAILED"};
  print(format("  %-42s ", subject.c_str()));
  Finding found{Verdict::kFailed, ""};
  try {
    found = find();
  } catch (const std::exception& error) {
    found.detail = error.what();
  }
  const std::string verdict = kNames.at(static_cast<size_t>(found.verdict));
  const char* gap = found.detail.empty() ? "" : ": ";
  print((found.verdict == Verdict::kNote ? "" : verdict + gap) + found.detail + "\n");
  if (found.verdict == Verdict::kFailed) failures_.push_back(section_ + ": " + subject);
  json_ += (json_.empty() ? "" : ", ") + ("{\"section\": " + quoted(section_)) +
           ", \"subject\": " + quoted(subject) + ", \"verdict\": " + quoted(verdict) +
           ", \"detail\": " + quoted(found.detail) + "}";
}

void Report::note(const std::string& subject, const std::string& detail) {
  add(subject, [&] { return Finding{Verdict::kNote, detail}; });
}

bool Report::finish() {
  section(failures_.empty() ? "Nothing failed." : "These failed:");
  for (const std::string& each : failures_) print("  " + each + "\n");
  if (as_json_) {
    std::printf("{\"ok\": %s, \"findings\": [%s]}\n", failures_.empty() ? "true" : "false",
                json_.c_str());
  }
  return failures_.empty();
}

}  // namespace doctor
