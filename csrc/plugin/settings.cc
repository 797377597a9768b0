#include "plugin/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <optional>
#include <string_view>

#include "abi/vocabulary.h"
#include "plugin/clock.h"
#include "plugin/placeholders.h"
#include "plugin/system.h"

namespace ncclprof::plugin {
namespace {

constexpr std::array<std::pair<std::string_view, uint32_t>, 6> kEventWords = {{
    {"channels", abi::kKernelCh},
    {"net", kNetworkEvents},
    {"phases", abi::kKernelPhase},
    {"launches", abi::kKernelLaunch},
    {"proxy", abi::kProxyCtrl},
    {"all", kNetworkEvents | abi::kKernelPhase | abi::kKernelLaunch | abi::kProxyCtrl},
}};

// This avoids std::tolower, which depends on the job's locale.
std::string lower_case(std::string text) {
  for (char& c : text) {
    c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return text;
}

// Returns the bytes in a unit. As in nccl-tests, K, M and G are powers of 1024. KB, MB and GB are powers of 1000.
std::optional<double> unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b") {
    return 1;
  }
  const size_t power = std::string_view("kmgt").find(unit[0]);
  unit.remove_prefix(1);
  if (power == std::string_view::npos || (!unit.empty() && unit != "i" && unit != "ib" && unit != "b")) {
    return std::nullopt;
  }
  double bytes = 1;
  for (size_t i = 0; i <= power; ++i) {
    bytes *= unit == "b" ? 1000 : 1024;
  }
  return bytes;
}

// Parses a whole number, or a size such as "1.5GiB". It ignores the job's locale.
std::optional<double> parse_number(std::string text, bool is_size) {
  text.erase(std::remove_if(text.begin(), text.end(), [](char c) { return c == ' ' || c == '\r'; }), text.end());
  const size_t length = std::min(text.find_first_not_of(is_size ? "0123456789." : "0123456789"), text.size());
  const std::string_view digits(text.data(), length);
  const auto points = static_cast<size_t>(std::count(digits.begin(), digits.end(), '.'));
  const std::optional<double> unit = unit_bytes(lower_case(text.substr(length)));
  if (points > 1 || length == points || !unit || (!is_size && length < text.size())) {
    return std::nullopt;
  }
  double value = 0;
  double scale = 1;
  for (size_t i = 0; i < length; ++i) {
    if (digits[i] != '.') {
      value = (value * 10) + (digits[i] - '0');
      scale *= i > digits.find('.') ? 10 : 1;
    }
  }
  return value * *unit / scale;
}

struct NumberRule {
  bool is_size;
  double min;
  double max;
  // Describes the valid values, for the warning.
  const char* expected;
};

void read_number(const char* name, uint64_t& setting, const NumberRule& rule) {
  const std::string text = environment(name);
  if (text.empty()) {
    return;
  }
  const std::optional<double> value = parse_number(text, rule.is_size);
  if (value && *value >= rule.min && *value <= rule.max) {
    setting = static_cast<uint64_t>(*value);
  } else {
    warn(name + ("=" + text.substr(0, 64)) + " is not " + rule.expected + "; using " + std::to_string(setting) + ".");
  }
}

void read_events(Settings& settings) {
  const std::string text = lower_case(environment("NCCL_PROF_EVENTS"));
  std::string unknown;
  for (size_t at = 0, end = 0; (at = text.find_first_not_of(", \r", end)) != std::string::npos;) {
    end = text.find_first_of(", \r", at);
    const std::string word = text.substr(at, end - at);
    const bool off = word[0] == '-';
    const auto* found = std::find_if(kEventWords.begin(), kEventWords.end(),
                                     [&](const auto& entry) { return entry.first == word.substr(off ? 1 : 0); });
    if (found == kEventWords.end()) {
      unknown += (unknown.empty() ? "" : ", ") + word;
    } else {
      (off ? settings.events_off : settings.events_on) |= found->second;
    }
  }
  if (!unknown.empty()) {
    warn("NCCL_PROF_EVENTS: ignoring " + unknown.substr(0, 64) +
         ". It takes net, phases, launches, proxy, all, channels and -channels.");
  }
}

void read_gpu_settings(Settings& settings) {
  settings.gpu_metrics = environment("NCCL_PROF_GPU_METRICS");
  settings.counters_library = environment("NCCL_PROF_COUNTERS");
  read_number("NCCL_PROF_PC_SAMPLING", settings.pc_interval, {false, 0, 1e18, "0, 1 or an interval in cycles"});
  if (!settings.gpu_metrics.empty() && settings.pc_interval != 0) {
    warn("NCCL_PROF_GPU_METRICS and NCCL_PROF_PC_SAMPLING exclude each other, so both are ignored.");
    settings.gpu_metrics.clear();
    settings.pc_interval = 0;
  }
  abi::SamplerSettings& sampler = settings.sampler;
  read_number("NCCL_PROF_GPU_BUFFER", sampler.buffer_bytes, {true, 64e3, 4e9, "a size from 64KB to 4GB"});
  read_number("NCCL_PROF_GPU_INTERVAL_US", sampler.interval_us, {false, 10, 1e6, "a whole number from 10 to 1000000"});
  read_number("NCCL_PROF_GPU_DECODE_MS", sampler.decode_ms, {false, 1, 6e4, "a whole number from 1 to 60000"});
  read_number("NCCL_PROF_GPU_SAMPLES", sampler.samples_per_decode, {false, 2, 1e5, "a whole number from 2 to 100000"});
  read_number("NCCL_PROF_GPU_DEVICES_PER_THREAD", sampler.devices_per_thread,
              {false, 1, 1024, "a whole number from 1 to 1024"});
}

}  // namespace

Settings read_settings() {
  constexpr double kKiB = 1024;
  constexpr double kMiB = kKiB * kKiB;
  constexpr double kNoLimit = 1e18;
  Settings settings;
  if (const std::string dir = environment("NCCL_PROF_DIR"); !dir.empty()) {
    // A simulation or a replay names the exact folder in which it will look for the files.
    settings.dir = clock::supplied_ns == nullptr ? fill_placeholders(dir) : dir;
  }
  // The job may change its working directory later.
  std::array<char, PATH_MAX> here{};
  if (settings.dir[0] != '/' && getcwd(here.data(), here.size()) != nullptr) {
    settings.dir = here.data() + ("/" + settings.dir);
  }
  settings.run_id = environment("NCCL_PROF_RUN");
  read_events(settings);
  read_gpu_settings(settings);
  read_number("NCCL_PROF_SAMPLE", settings.sample, {false, 1, 1e9, "a whole number from 1 to 1000000000"});
  read_number("NCCL_PROF_MIN_BYTES", settings.min_bytes, {true, 0, kNoLimit, "a size, such as 64KiB"});
  read_number("NCCL_PROF_MAX_DISK", settings.max_disk, {true, 64 * kKiB, kNoLimit, "a size of 64KiB or more"});
  read_number("NCCL_PROF_BUFFER", settings.buffer, {true, kMiB, 4096 * kMiB, "a size from 1MiB to 4GiB"});
  read_number("NCCL_PROF_FLUSH_MS", settings.flush_ms, {false, 1, 1000, "a whole number from 1 to 1000"});
  return settings;
}

bool read_is_disabled() {
  uint64_t disable = 0;
  read_number("NCCL_PROF_DISABLE", disable, {false, 0, 1, "0 or 1"});
  return disable == 1;
}

}  // namespace ncclprof::plugin
