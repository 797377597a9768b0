// The state that callbacks keep for one rank of one communicator, and the table of all such contexts.
//
// NCCL's threads and the writer share a context without a lock. Its fields are grouped by the thread that writes
// them, on separate cache lines.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "format/fields.h"
#include "plugin/handle.h"
#include "plugin/identity.h"
#include "plugin/names.h"

namespace ncclprof::plugin {

// What a count of records counts: operations, channels, or any other record.
enum class Unit : uint8_t { kOps, kChannels, kOthers };
constexpr size_t kUnits = 3;

using DropCounts = std::array<std::atomic<int64_t>, kUnits>;

// A context is never freed, so that a late event can always read it.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the padding separates the cache lines.
struct Context {
  // These fields are set before the context is published.
  int abi = 0;
  int process = 0;  // It is 0, unless a simulation or a replay acts as several processes.
  int n_ranks = 0;  // 0 if unknown.
  int n_nodes = 0;
  int64_t started_ns = 0;
  uint64_t sample = 1;     // One operation in this many is recorded.
  uint64_t min_bytes = 0;  // Smaller operations are not recorded.
  GpuIdentity gpu;
  int* nccl_mask = nullptr;  // NCCL's activation mask. It may be written only during a call from NCCL.
  // Two counts for each peer: the receives from it, and then the sends to it.
  std::atomic<uint32_t>* peer_counts = nullptr;
  uint32_t n_peers = 0;

  // Before ABI v4 these arrive with the first operation. `name` may be read once `identified` is set.
  std::atomic<uint64_t> comm_id{0};
  std::atomic<int> rank{-1};
  std::atomic<bool> identifying{false};
  std::atomic<bool> identified{false};
  std::array<char, format::Fields::kMaxText + 1> name{};

  std::atomic<uint32_t> mask{0};             // The types of event that are recorded for this context.
  std::atomic<uint32_t> switched_events{0};  // The types that plugin/network_switch.h has added at any time.
  std::atomic<int64_t> closed_ns{format::kUnknown};

  // The threads that issue work write these counts, which include what is not recorded.
  alignas(64) std::atomic<uint32_t> n_ops{0};
  std::atomic<uint32_t> n_calls{0};
  std::atomic<uint32_t> n_switch_changes{0};  // The network switch's changes that have been applied.
  std::array<std::atomic<uint32_t>, names::kFirstDtype> n_calls_by_func{};

  // The thread that polls the GPU writes these. They are the GPU's times when a channel's start, and a channel's end,
  // were last paired with the host's time. plugin/callbacks.h calls such a pair an anchor.
  alignas(64) std::atomic<uint64_t> anchored_start{0};
  std::atomic<uint64_t> anchored_end{0};

  DropCounts dropped{};  // The records that found the buffer full. The writer takes these counts and resets them.

  // The state that plugin/safeguards.h keeps for this context. It identifies a kernel by its first operation.
  struct Hazards {
    struct Transfer {
      std::atomic<uint32_t> kernel{0};
      std::atomic<int> peer{0};
      std::atomic<uint64_t> bytes{0};
    };

    std::atomic<bool> shares_gpu{false};          // Another rank of the communicator uses the same GPU in this process.
    std::atomic<uint32_t> n_calls_at_capture{0};  // `n_calls` at the latest call that was captured into a graph.
    std::atomic<uint32_t> first_op_of_replay{0};  // The latest kernel that was a graph's replay.
    // These two count the kernels outside graphs that NCCL has launched, and those whose operations it has enqueued.
    std::atomic<uint32_t> n_eager_launches{0};
    std::atomic<uint32_t> n_eager_enqueues{0};
    // The kernel and the root of the latest Broadcast.
    std::atomic<uint32_t> broadcast_kernel{0};
    std::atomic<int> broadcast_root{0};
    std::array<Transfer, 2> transfers{};  // The latest receive, and the latest send.
  };
  alignas(64) Hazards hazards;
};

namespace contexts {

// All contexts, indexed by their number. Number 0 is never used.
inline std::array<std::atomic<Context*>, kMaxContexts> all;
// One more than the highest number in use.
inline std::atomic<uint32_t> limit{1};
// Counts the events that name no context of this process.
inline DropCounts unmatched;
// Counts the events that have no context by design, such as another process's transfers, and found the buffer full.
inline DropCounts dropped;

[[gnu::always_inline]] inline Context* find(Handle handle) {
  return all[handle.context()].load(std::memory_order_acquire);
}

// Visits the open contexts among the latest 1,024. The limit keeps init cheap in a job that makes
// communicators all the time.
template <class Visit>
void for_each_recent(Visit visit) {
  constexpr uint32_t kMaxRecent = 1024;
  const uint32_t end = limit;
  for (uint32_t number = end > kMaxRecent ? end - kMaxRecent : 1; number < end; ++number) {
    if (Context* context = all[number]; context != nullptr && context->closed_ns == format::kUnknown) {
      visit(*context);
    }
  }
}

}  // namespace contexts
}  // namespace ncclprof::plugin
