// libnccl-profiler-tape.so writes each of NCCL's calls to a tape, and passes the call on to the real plugin.
//
// A tape is a file with one line of JSON for each call, which can be replayed without a GPU. This library is for
// bug reports and not for training: every call takes a lock and a write, so that a crash loses nothing.

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <system_error>
#include <tuple>
#include <vector>

#include "abi/exports.h"
#include "abi/listener.h"
#include "host/plugin.h"
#include "tape/lines.h"

namespace ncclprof::tape {
namespace {

constexpr size_t kMaxTapeBytes = size_t{1} << 30U;
// `create_file` gives up after finding this many names taken.
constexpr int kMaxNamesTried = 10'000;

void warn(const std::string& message) {
  std::ignore = std::fprintf(stderr, "nccl-prof: warning: %s\n", message.c_str());
}

std::string plugin_beside_this_library() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&warn), &self);
  const std::string path = self.dli_fname != nullptr ? self.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1) + "libnccl-profiler-prof.so";
}

// Creates the tape under a free name. Processes on other hosts, or in other containers, may have the same pid.
int create_file() {
  const char* folder = std::getenv("NCCL_PROF_TAPE");  // NOLINT(concurrency-mt-unsafe)
  const std::string stem = std::string(folder != nullptr ? folder : ".") + "/process-" + std::to_string(getpid());
  for (int attempt = 0; attempt < kMaxNamesTried; ++attempt) {
    const std::string path = stem + (attempt == 0 ? "" : "-" + std::to_string(attempt)) + ".jsonl";
    if (const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        file >= 0 || errno != EEXIST) {
      if (file < 0) {
        warn("cannot write " + path + ": " + std::generic_category().message(errno) + ". There will be no tape.");
      }
      return file;
    }
  }
  return -1;
}

// Writes the tape. While it records, it gives NCCL small numbers in place of the plugin's contexts and handles.
class Recorder {
 public:
  explicit Recorder(int version) : plugin_(plugin_beside_this_library(), version), file_(create_file()) {}

  // The plugin gets NCCL's own mask, because its safeguards may change that later.
  void* init(const abi::Membership& comm, int* mask) {
    void* context = plugin_.init(comm, mask).value_or(nullptr);
    const auto events = static_cast<uint32_t>(__atomic_load_n(mask, __ATOMIC_RELAXED));
    const std::scoped_lock hold(lock_);
    context = contexts_.number(context, file_ >= 0);
    write([&](Line line) { return line.init(context, comm, pid_, events); });
    return context;
  }

  void* start(void* context, const abi::Event& event) {
    std::unique_lock hold(lock_);
    // With PXN, NCCL's proxy thread also sends for ranks of other processes. The context and the parent of such a
    // ProxyOp are that process's numbers, which mean nothing to the plugin in this one.
    const bool is_foreign = event.type == abi::kProxyOp && event.pid != pid_;
    abi::Event inner = event;
    inner.parent = is_foreign ? nullptr : handles_.original(event.parent);
    inner.group = handles_.original(event.group);
    void* inner_context = is_foreign ? nullptr : contexts_.original(context);
    // The line comes first, so that it is on the tape if the call never returns.
    void* handle = handles_.number(nullptr, file_ >= 0);
    write([&](Line line) { return line.start(context, handle, event); });
    hold.unlock();  // When a CUDA graph is captured, the plugin may wait for another thread's events.
    void* original = plugin_.with_caller([&](const auto& caller) { return caller.start_any(inner_context, inner); });
    hold.lock();
    return handle != nullptr ? handles_.set(handle, original) : original;
  }

  void state(void* handle, const abi::StateChange& change) {
    const std::scoped_lock hold(lock_);
    write([&](Line line) { return line.state(handle, change); });
    plugin_.with_caller([&](const auto& caller) { caller.state(handles_.original(handle), change); });
  }

  void stop(void* handle, uint64_t cpu_ns) {
    const std::scoped_lock hold(lock_);
    write([&](Line line) { return line.stop(handle, cpu_ns); });
    plugin_.with_caller([&](const auto& caller) { caller.stop(handles_.original(handle), cpu_ns); });
  }

  void finalize(void* context) {
    std::unique_lock hold(lock_);
    write([&](Line line) { return line.finalize(context); });
    void* inner = contexts_.original(context);
    hold.unlock();  // The plugin may wait for the thread that writes its trace.
    plugin_.with_caller([&](const auto& caller) { caller.finalize(inner); });
  }

 private:
  // Maps the tape's numbers to the plugin's values. Those values are far above any index, so the two cannot be
  // confused.
  class HandleTable {
   public:
    // Returns a new number for a value. Once the tape has ended, it returns the value itself.
    void* number(void* original, bool is_recording) {
      if (!is_recording) {
        return original;
      }
      originals_.push_back(original);
      return reinterpret_cast<void*>(originals_.size() - 1);  // NOLINT(performance-no-int-to-ptr)
    }
    // Fills in the value of a number that was given out before the plugin had returned that value.
    void* set(void* number, void* original) {
      originals_[reinterpret_cast<uintptr_t>(number)] = original;
      return number;
    }
    void* original(void* number) const {
      const auto index = reinterpret_cast<uintptr_t>(number);
      return index < originals_.size() ? originals_[index] : number;
    }

   private:
    std::vector<void*> originals_{nullptr};
  };

  // Appends the line that `format` builds, and ends the tape if that fails. The caller holds the lock.
  template <class Format>
  void write(Format format) {
    if (file_ < 0) {
      return;
    }
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    const int thread = threads_.emplace(syscall(SYS_gettid), static_cast<int>(threads_.size())).first->second;
    const std::string text = format(Line(plugin_.version(), (now.tv_sec * 1'000'000'000) + now.tv_nsec, thread));
    written_ += text.size();
    if (written_ > kMaxTapeBytes || ::write(file_, text.data(), text.size()) != static_cast<ssize_t>(text.size())) {
      warn(written_ > kMaxTapeBytes ? "the tape ends here, at its limit of 1 GiB."
                                    : "the tape ends here: a write failed.");
      close(file_);
      file_ = -1;
    }
  }

  host::Plugin plugin_;
  int file_;
  int pid_ = getpid();
  size_t written_ = 0;
  std::mutex lock_;
  HandleTable contexts_;
  HandleTable handles_;
  std::map<long, int> threads_;  // From the kernel's thread id to the thread's number on the tape.
};

// It is never destroyed, because NCCL's threads may call while the process exits.
std::atomic<Recorder*> recorder;
std::mutex recorder_lock;

// The child of a fork starts a tape of its own at its next init. It gets a new lock, because the old one may be held by
// a thread that does not exist in the child.
[[gnu::constructor]] void on_load() {
  pthread_atfork(nullptr, nullptr, [] {
    recorder = nullptr;
    new (&recorder_lock) std::mutex;
  });
}

struct Listener {
  static constexpr const char* kName = "nccl-prof tape";

  // No exception may reach NCCL.
  template <class Use>
  static void* with_recorder(Use use) noexcept {
    try {
      Recorder* current = recorder.load();
      return current != nullptr ? use(*current) : nullptr;
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  static void* init(int version, const abi::Membership& comm, int* mask, abi::Config* config) noexcept {
    if (config != nullptr) {
      *config = {};
    }
    try {
      const std::scoped_lock hold(recorder_lock);
      if (recorder.load() == nullptr) {
        recorder = new Recorder(version);
      }
    } catch (const std::exception& error) {
      std::ignore = std::fprintf(stderr, "nccl-prof: warning: nothing will be recorded: %s\n", error.what());
    }
    return with_recorder([&](Recorder& to) { return to.init(comm, mask); });
  }
  static void* start(int /*version*/, void* context, const abi::Event& event) {
    return with_recorder([&](Recorder& to) { return to.start(context, event); });
  }
  static void state(int /*version*/, void* handle, const abi::StateChange& change) {
    with_recorder([&](Recorder& to) { return to.state(handle, change), nullptr; });
  }
  static void stop(int /*version*/, void* handle, uint64_t cpu_ns) {
    with_recorder([&](Recorder& to) { return to.stop(handle, cpu_ns), nullptr; });
  }
  static void finalize(int /*version*/, void* context) {
    with_recorder([&](Recorder& to) { return to.finalize(context), nullptr; });
  }
};

template <int V>
constexpr abi::Profiler<V> kProfiler = abi::Listening<Listener, V>::kProfiler;

}  // namespace
}  // namespace ncclprof::tape

NCCL_PROF_EXPORT_PROFILERS(ncclprof::tape::kProfiler)
