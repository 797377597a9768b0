// Loads a profiler plugin the way NCCL does, and keeps its activation mask.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <variant>

#include "abi/caller.h"
#include "abi/stand_in.h"

namespace ncclprof::host {

class Plugin {
 public:
  // Loads a library at this ABI version. Version 0 means the newest that it exports. Throws std::runtime_error.
  Plugin(const std::string& path, int version);
  // Wraps a plugin that is already in this process.
  explicit Plugin(abi::AnyCaller caller) : caller_(caller) {}
  // The destructor leaves the library loaded, as NCCL does while communicators are open. Only `close` unloads it.
  ~Plugin() = default;
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;

  // Unloads the library. Nothing may be called after this.
  void close();

  // Calls the plugin's init. Returns the context, which may be null, or nothing if the init failed.
  std::optional<void*> init(const abi::Membership& comm) { return init(comm, mask_); }
  // This overload has the plugin write to the caller's mask, so `mask()` does not show its choice.
  std::optional<void*> init(const abi::Membership& comm, int* mask);

  // Calls `use` with the abi::Caller of this plugin's version.
  template <class Use>
  decltype(auto) with_caller(Use use) const {  // NOLINT(modernize-use-nodiscard): it may be void.
    return std::visit(use, caller_);
  }

  [[nodiscard]] int version() const { return static_cast<int>(caller_.index()) + 1; }
  [[nodiscard]] uint32_t mask() const { return static_cast<uint32_t>(__atomic_load_n(mask_, __ATOMIC_RELAXED)); }
  // Returns whether the plugin asked, at its latest init, for the host's time in each call. It can from ABI v8 on.
  [[nodiscard]] bool wants_stamps() const { return wants_stamps_.load(std::memory_order_relaxed); }
  // Returns the extra interface that our own plugin offers to a program that takes NCCL's place. It is null for any
  // other plugin.
  [[nodiscard]] const abi::StandIn* stand_in() const;

 private:
  // Allocates a mask that is never freed, since a plugin's threads may write to it until the process ends.
  static int* new_mask();

  void* library_ = nullptr;
  abi::AnyCaller caller_;
  int* mask_ = new_mask();
  std::atomic<bool> wants_stamps_{false};
};

}  // namespace ncclprof::host
