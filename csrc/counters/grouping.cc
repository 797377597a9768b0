#include "counters/grouping.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace ncclprof::counters {
namespace {

constexpr size_t kMaxMetrics = 256;
constexpr size_t kMaxNameBytes = 200;
constexpr size_t kSuggestions = 3;

size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replaced = std::exchange(diagonal, row[j + 1]) + (letter == b[j] ? 0 : 1);
      row[j + 1] = std::min({replaced, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

// Throws a Failure that suggests the nearest names. Those that only add a suffix to `name` come first.
[[noreturn]] void throw_unknown_metric(Backend& gpus, int device, const std::string& name) {
  std::vector<std::pair<size_t, std::string>> near;
  for (const Metric& metric : gpus.metrics(device)) {
    const bool completes = metric.name.rfind(name + ".", 0) == 0;
    near.emplace_back(completes ? 0 : edit_distance(name, metric.name), metric.name);
  }
  std::sort(near.begin(), near.end());
  Names names;
  for (size_t i = 0; i < std::min(near.size(), kSuggestions); ++i) {
    names.push_back(near[i].second);
  }
  throw Failure("GPU " + std::to_string(device) + " has no metric " + name + ". The nearest are " +
                joined(names, ", ") + ".");
}

Names words_in(const std::string& list) {
  Names words;
  for (size_t at = 0, end = 0; (at = list.find_first_not_of(", \t\r\n", end)) != std::string::npos;) {
    end = list.find_first_of(", \t\r\n", at);
    words.push_back(list.substr(at, std::min(end - at, kMaxNameBytes)));
  }
  if (words.empty() || words.size() > kMaxMetrics) {
    throw Failure("name from 1 to " + std::to_string(kMaxMetrics) + " metrics, or \"default\".");
  }
  return words;
}

void add_to_first_fitting_group(Backend& gpus, int device, const std::string& name, std::vector<Names>& groups) {
  for (const Names& group : groups) {
    if (std::find(group.begin(), group.end(), name) != group.end()) {
      return;
    }
  }
  for (Names& group : groups) {
    group.push_back(name);
    if (gpus.n_passes(device, group) == 1) {
      return;
    }
    group.pop_back();
  }
  groups.push_back({name});
}

}  // namespace

std::string joined(const Names& names, const char* separator) {
  std::string text;
  for (const std::string& name : names) {
    text += (text.empty() ? "" : separator) + name;
  }
  return text;
}

void check_device(Backend& gpus, int device) {
  if (const int n_devices = gpus.n_devices(); device < 0 || device >= n_devices) {
    throw Failure("there is no GPU " + std::to_string(device) + ": this process sees " + std::to_string(n_devices) +
                  ".");
  }
}

std::vector<Names> groups_for(Backend& gpus, int device, const std::string& list) {
  check_device(gpus, device);
  std::vector<Names> groups;
  for (const std::string& word : words_in(list)) {
    const bool is_default = word == "default";
    for (const std::string& name : is_default ? gpus.default_metrics() : Names{word}) {
      const size_t n_passes = gpus.n_passes(device, {name});
      if (n_passes == 1) {
        add_to_first_fitting_group(gpus, device, name, groups);
      } else if (!is_default && n_passes == 0) {
        throw_unknown_metric(gpus, device, name);
      } else if (!is_default) {
        throw Failure(name + " takes " + std::to_string(n_passes) +
                      " passes by itself. That would mean replaying kernels, which deadlocks a collective.");
      }
    }
  }
  if (groups.empty()) {
    throw Failure("GPU " + std::to_string(device) + " has none of the default metrics.");
  }
  return groups;
}

}  // namespace ncclprof::counters
