#include "host/plugin.h"

#include <dlfcn.h>

#include <array>
#include <cstdarg>
#include <cstdio>
#include <forward_list>
#include <mutex>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace ncclprof::host {
namespace {

void* open_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw std::runtime_error(std::string("cannot load the plugin: ") + dlerror());  // NOLINT(concurrency-mt-unsafe)
  }
  return library;
}

// Searches from version V downwards for the wanted version, or for any if `version` is 0.
template <int V = abi::kNewest>
abi::AnyCaller find_caller(void* library, const std::string& path, int version) {
  if (void* symbol = dlsym(library, ("ncclProfiler_v" + std::to_string(V)).c_str());
      symbol != nullptr && (version == 0 || version == V)) {
    return abi::Caller<V>(symbol);
  }
  if constexpr (V > 1) {
    return find_caller<V - 1>(library, path, version);
  }
  dlclose(library);
  const std::string wanted = version == 0 ? "1 to v" + std::to_string(abi::kNewest) : std::to_string(version);
  throw std::runtime_error(path + " exports no ncclProfiler_v" + wanted);
}

// NOLINTNEXTLINE(modernize-avoid-variadic-functions): NCCL's logger is one.
void log_warnings(int level, unsigned long /*subsystem*/, const char* /*file*/, int /*line*/, const char* format, ...) {
  constexpr int kWarn = 2;  // NCCL_LOG_WARN
  if (level != kWarn) {
    return;
  }
  std::array<char, 1024> message{};
  va_list arguments;
  va_start(arguments, format);
  std::ignore = std::vsnprintf(message.data(), message.size(), format, arguments);
  va_end(arguments);
  std::ignore = std::fprintf(stderr, "plugin: %s\n", message.data());
}

}  // namespace

Plugin::Plugin(const std::string& path, int version)
    : library_(open_library(path)), caller_(find_caller(library_, path, version)) {}

int* Plugin::new_mask() {
  static auto* const masks = new std::forward_list<int>;
  static std::mutex lock;
  const std::scoped_lock hold(lock);
  return &masks->emplace_front();
}

void Plugin::close() {
  if (library_ != nullptr) {
    dlclose(std::exchange(library_, nullptr));
  }
}

std::optional<void*> Plugin::init(const abi::Membership& comm, int* mask) {
  void* context = nullptr;
  abi::Config config{};
  const int result =
      with_caller([&](const auto& caller) { return caller.init(comm, &context, mask, log_warnings, &config); });
  wants_stamps_.store(config.cpu_clock != 0, std::memory_order_relaxed);
  return result == abi::kSuccess ? std::optional(context) : std::nullopt;
}

const abi::StandIn* Plugin::stand_in() const {
  void* symbol = library_ != nullptr ? dlsym(library_, abi::kStandInSymbol) : nullptr;
  const auto entry = reinterpret_cast<abi::StandInEntry>(symbol);
  return entry != nullptr ? entry(abi::kStandInVersion) : nullptr;
}

}  // namespace ncclprof::host
