#include "plugin/gpu_samples.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "plugin/clock.h"
#include "plugin/system.h"

namespace ncclprof::plugin::gpu_samples {
namespace {

using format::Detail;

// A batch of samples is split into records of about this size.
constexpr size_t kRecordBytes = 16U << 10U;
constexpr size_t kMaxQueuedBytes = 16U << 20U;
constexpr size_t kMaxFunctionNameBytes = 1024;
// Stopping may wait for the GPU, which never becomes idle if a kernel hangs.
constexpr time_t kMaxStopSeconds = 3;

struct Record {
  Detail kind;
  std::array<int64_t, 4> values;
  std::string data;
};

// It is never destroyed, because the library's threads may deliver samples while the process exits.
struct State {
  std::mutex lock;
  std::vector<Record> waiting;
  size_t waiting_bytes = 0;
  std::set<std::string> printed_warnings;
  std::timed_mutex lifecycle;  // Guards the fields below it.
  bool is_loaded = false;
  const abi::CountersJob* library = nullptr;
};

std::atomic<State*> state;
std::atomic<bool> is_child{false};

void warn_once(const char* why) noexcept try {
  const std::scoped_lock hold(state.load()->lock);
  if (state.load()->printed_warnings.insert(why).second) {
    warn(std::string("the GPU is not being sampled: ") + why + " Collectives are recorded as usual.");
  }
} catch (const std::exception& error) {
  warn_without_memory("the GPU is not being sampled", error.what());
}

// Queues a record for the writer, or counts it as dropped if the queue is full.
void submit(Record record) {
  State& current = *state.load();
  const std::scoped_lock hold(current.lock);
  if (current.waiting_bytes > kMaxQueuedBytes) {
    ++contexts::dropped[static_cast<size_t>(Unit::kOthers)];
    return;
  }
  current.waiting_bytes += sizeof record + record.data.size();
  current.waiting.push_back(std::move(record));
}

template <class T>
void append(std::string& data, T value) {
  data.append(reinterpret_cast<const char*>(&value), sizeof value);
}

uint32_t saturate_to_uint32(uint64_t value) { return static_cast<uint32_t>(std::min<uint64_t>(value, UINT32_MAX)); }

// Encodes a batch of metrics as `gpu_samples` records. docs/internals/trace-format.md gives their layout.
void on_metrics(const abi::MetricBatch* batch) {
  if (batch->failure != nullptr) {
    warn_once(batch->failure);
    return;
  }
  auto n_overflows = static_cast<int64_t>(batch->n_overflows);
  for (size_t at = 0; at < batch->n_samples || n_overflows > 0;) {
    std::string data = std::string(batch->metrics) + '\0';
    for (const size_t limit = data.size() + kRecordBytes; at < batch->n_samples && data.size() < limit; ++at) {
      append(data, batch->times_ns[2 * at]);
      append(data, saturate_to_uint32(
                       static_cast<uint64_t>(format::minus(batch->times_ns[(2 * at) + 1], batch->times_ns[2 * at]))));
      for (size_t metric = 0; metric < batch->n_metrics; ++metric) {
        append(data, static_cast<float>(batch->values[(at * batch->n_metrics) + metric]));
      }
    }
    submit(
        {Detail::kGpuSamples, {batch->device, clock::now_ns(), clock::unix_ns(), std::exchange(n_overflows, 0)}, data});
  }
}

// Encodes a batch of PC samples as `pc_samples` records, each for one function.
void on_pcs(const abi::PcBatch* batch) {
  if (batch->failure != nullptr) {
    warn_once(batch->failure);
    return;
  }
  std::map<std::pair<uint64_t, std::string>, std::vector<const abi::PcRow*>> by_function;
  for (size_t at = 0; at < batch->n_rows; ++at) {
    by_function[{batch->rows[at].module, batch->rows[at].function}].push_back(&batch->rows[at]);
  }
  const int64_t now_ns = clock::now_ns();
  for (const auto& [function, rows] : by_function) {
    for (auto row = rows.begin(); row != rows.end();) {
      std::map<std::string, uint8_t> numbers;
      std::string reasons;
      std::string counts;
      for (; row != rows.end() && counts.size() < kRecordBytes && numbers.size() < UINT8_MAX; ++row) {
        const auto [entry, is_new] = numbers.try_emplace((*row)->reason, numbers.size());
        reasons += is_new ? (reasons.empty() ? "" : ",") + entry->first : "";
        append(counts, saturate_to_uint32((*row)->address));
        append(counts, saturate_to_uint32((*row)->n_samples));
        append(counts, entry->second);
      }
      std::string data = function.second.substr(0, kMaxFunctionNameBytes);
      data.append(1, '\0').append(reasons).append(1, '\0').append(counts);
      submit({Detail::kPcSamples, {batch->device, now_ns, static_cast<int64_t>(function.first), 0}, data});
    }
  }
  if (batch->n_dropped > 0) {
    submit({Detail::kPcSamples, {batch->device, now_ns, 0, static_cast<int64_t>(batch->n_dropped)}, {}});
  }
}

// Wraps a sink, because the library's threads cannot handle an exception from the plugin.
template <class Batch, void (*Sink)(const Batch*)>
void catch_exceptions(const Batch* batch) noexcept try {
  Sink(batch);
} catch (const std::exception&) {
  ++contexts::dropped[static_cast<size_t>(Unit::kOthers)];
}

// Loads the library that the settings name, or else the one in this plugin's own folder.
void load(const Settings& settings) {
  std::string path = settings.counters_library;
  if (Dl_info self{}; path.empty() && dladdr(&state, &self) != 0) {
    path = self.dli_fname;
    path = path.substr(0, path.rfind('/') + 1) + "libnccl-prof-counters.so";
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* table = library != nullptr ? dlsym(library, "ncclProfCountersJob_v1") : nullptr;
  if (table == nullptr) {
    warn_once((path + " cannot be loaded. It is built only where CUPTI's headers are found: see `nccl-prof doctor`.")
                  .c_str());
  }
  state.load()->library = static_cast<const abi::CountersJob*>(table);
}

}  // namespace

void watch(const Settings& settings, int device) noexcept try {
  if ((settings.gpu_metrics.empty() && settings.pc_interval == 0) || is_child) {
    return;
  }
  [[maybe_unused]] static State* const made = state = new State;
  const std::scoped_lock hold(state.load()->lifecycle);
  if (!std::exchange(state.load()->is_loaded, true)) {
    load(settings);
  }
  if (const abi::CountersJob* library = state.load()->library; library != nullptr) {
    const abi::JobSinks sinks{catch_exceptions<abi::MetricBatch, on_metrics>, catch_exceptions<abi::PcBatch, on_pcs>,
                              warn_once};
    const abi::JobSettings job{settings.gpu_metrics.c_str(), settings.pc_interval, settings.run_id.c_str(),
                               settings.sampler, sinks};
    library->watch(&job, std::max(device, 0));
    // Exit handlers run in reverse order, so this one runs before the driver's and CUPTI's.
    [[maybe_unused]] static const int registered = std::atexit([] { stop_unless(nullptr); });
  }
} catch (const std::exception& error) {
  warn_without_memory("the GPU is not being sampled", error.what());
}

void stop_unless(const std::atomic<int>* n_open) noexcept {
  State* current = is_child ? nullptr : state.load();
  if (current == nullptr) {
    return;
  }
  const std::unique_lock hold(current->lifecycle,
                              std::chrono::system_clock::now() + std::chrono::seconds(kMaxStopSeconds));
  if (!hold.owns_lock() || current->library == nullptr || (n_open != nullptr && *n_open > 0)) {
    return;
  }
  // Stop on a separate thread, which can be abandoned if it does not return in time.
  pthread_t thread{};
  const auto body = [](void* stop) -> void* {
    reinterpret_cast<void (*)()>(stop)();
    return nullptr;
  };
  timespec deadline{};
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += kMaxStopSeconds;
  if (pthread_create(&thread, nullptr, body, reinterpret_cast<void*>(current->library->stop)) == 0 &&
      pthread_timedjoin_np(thread, nullptr, &deadline) != 0) {
    current->library = nullptr;
    pthread_detach(thread);
    warn_once("it did not answer when sampling was stopped, as when a kernel hangs.");
  }
}

void write_to(Stream& stream) {
  State* current = is_child ? nullptr : state.load();
  if (current == nullptr) {
    return;
  }
  std::vector<Record> records;
  {
    const std::scoped_lock hold(current->lock);
    records.swap(current->waiting);
    current->waiting_bytes = 0;
  }
  for (const auto& [kind, values, data] : records) {
    stream.process_log().detail(kind, {values[0], values[1], values[2], values[3]}, data);
    stream.flush_if_full();
  }
}

void after_fork_in_child() { is_child = state.load() != nullptr; }

}  // namespace ncclprof::plugin::gpu_samples
