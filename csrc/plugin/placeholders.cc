#include "plugin/placeholders.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "plugin/identity.h"

namespace ncclprof::plugin {
namespace {

// All three values then fit in one file name, which may have 255 bytes.
constexpr size_t kMaxValueBytes = 80;

// This avoids std::isalnum, which depends on the job's locale.
bool is_safe(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '.' || c == '-';
}

// Makes a value safe as a file name. The result is not empty, has no slash and does not start with a dot, so it cannot
// name a parent folder.
std::string as_file_name(const std::string& value, const std::string& fallback) {
  std::string name = value.empty() ? fallback : value.substr(0, kMaxValueBytes);
  std::replace_if(name.begin(), name.end(), [](char c) { return !is_safe(c); }, '_');
  if (name[0] == '.') {
    name[0] = '_';
  }
  return name;
}

}  // namespace

std::string fill_placeholders(std::string_view pattern) {
  const std::array<std::pair<std::string_view, std::string>, 3> values = {{
      {"{job}", as_file_name(find_job_id(), "no-job")},
      {"{user}", as_file_name(find_user_name(), std::to_string(getuid()))},
      {"{host}", as_file_name(find_host_name(), "no-host")},
  }};
  std::string path;
  while (!pattern.empty()) {
    const auto* found = std::find_if(values.begin(), values.end(), [&](const auto& entry) {
      return pattern.substr(0, entry.first.size()) == entry.first;
    });
    if (found == values.end()) {
      path += pattern.front();
      pattern.remove_prefix(1);
    } else {
      path += found->second;
      pattern.remove_prefix(found->first.size());
    }
  }
  return path;
}

}  // namespace ncclprof::plugin
