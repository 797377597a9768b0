// A Program says what every rank does in one step of a simulation. sim/nccl_sim/engine/program.py builds it.
//
// It has four tables. An Action is a kernel. A Task is one NCCL call within that kernel. A Match joins the tasks of
// different ranks that make up one collective, or one send and its receive. A Drag is an extra delay on some
// channels of a match. Faults are only numbers in these tables, such as a delay of kNever, or a list of slow links.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "host/rings.h"

namespace ncclprof::sim {

// A time that never comes, or a delay without end.
constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
constexpr int32_t kNone = -1;

// Adds a delay to a time. The result is kNever if either one is.
constexpr int64_t later(int64_t time_ns, int64_t delay_ns) {
  return time_ns == kNever || delay_ns == kNever ? kNever : time_ns + delay_ns;
}

// A kernel. It is NCCL's if it has a member, and otherwise the application's. Each rank issues its actions in
// order.
struct Action {
  static constexpr int32_t kAll = -2;
  enum Flag : uint8_t {
    kGrouped = 1,  // Its calls are between ncclGroupStart and ncclGroupEnd.
    kCapture = 2,  // It is captured into a graph, so nothing runs.
    kReplay = 4,   // It is launched by a graph, so the application makes no NCCL call.
    // The plugin finds its buffer full during this action.
    kLosesRecords = 8,
    // The host does not poll the GPU's progress while this action runs, so timestamps may be overwritten.
    kHoldsPoller = 16,
  };

  int64_t host_ns = 0;  // How long the host is busy before it makes the call.
  int64_t gpu_ns = 0;   // How long the GPU computes before NCCL's kernel, or the length of the application's kernel.
  int32_t rank = 0;
  int32_t member = kNone;  // The index of its MemberSpec: the communicator, and this rank's place in it.
  int32_t sync = kNone;    // An earlier action of the rank that the host waits for first, or kAll for all.
  // The device waits for these earlier actions of the same rank: the previous one on its stream, the previous one on
  // its communicator, and one that it waits for as if through a CUDA event.
  int32_t after_stream = kNone;
  int32_t after_comm = kNone;
  int32_t after_event = kNone;
  int32_t first_task = 0;
  int32_t n_tasks = 0;
  uint8_t stream = 0;
  uint8_t flags = 0;
};

// One rank's NCCL call. A kernel runs its tasks in stages, and the tasks of one stage run at the same time.
struct Task {
  enum Flag : uint8_t {
    kSameStage = 1,   // It is in the same stage as the previous task.
    kSameWork = 2,    // It shares one work (see host/rings.h) with the previous task, on the channels that both use.
    kEager = 4,       // A send that fits the buffers, and does not wait for its receive.
    kStalls = 8,      // It starts, and never ends.
    kUncounted = 16,  // The device counts it as work and the host does not.
    kToSelf = 32,     // A send or a receive whose peer is the rank itself.
    kSymmetric = 64,  // Its buffers are registered as symmetric memory.
  };

  uint64_t count = 0;
  int64_t early_ns = 0;  // How much earlier than its match it ends.
  int32_t match = 0;
  int32_t peer = 0;       // The peer of a send or a receive, or the root of a collective.
  int32_t graph = kNone;  // The same for a captured call and its replays.
  uint8_t func = 0;
  uint8_t dtype = 0;
  uint8_t flags = 0;
};

// A collective, or a send with its receive.
struct Match {
  static constexpr size_t kLimits = 3;  // The number of values that `limit` can have.

  int64_t transfer_ns = 0;  // The duration, counted from the arrival of the last rank.
  int64_t net_bytes = 0;    // The bytes that each channel sends over each link between nodes that it uses.
  // The part of `transfer_ns` in which data flows. The rest is latency. At 0, the match uses no shared link.
  int64_t data_ns = 0;
  // How much of each rank's NVLink, and of each NIC that it uses, the match takes. This includes the protocol's flags.
  int64_t nvlink_bytes = 0;
  int64_t nic_bytes = 0;
  host::Channels channels = 0;
  // The number of tasks in the match.
  int32_t n_parties = 0;
  int32_t first_drag = 0;
  int32_t n_drags = 0;
  uint8_t algo = 0;
  uint8_t proto = 0;
  // What sets `data_ns`: NVLink, the NIC or the channels. See `Limit` in sim/nccl_sim/model/cost.py.
  uint8_t limit = 0;
};

// An extra delay on some channels of a match.
struct Drag {
  host::Channels channels = 0;
  int64_t extra_ns = 0;
  int32_t sender = kNone;  // The world rank whose link causes the delay, if a link does.
};

// A link that has only 1/factor of its capacity.
struct SlowLink {
  int32_t link = 0;
  double factor = 1;
};

struct Program {
  std::vector<Action> actions;
  std::vector<Task> tasks;
  std::vector<Match> matches;
  std::vector<Drag> drags;
  std::vector<SlowLink> slow_links;
};

// Describes one rank of one communicator.
struct MemberSpec {
  uint64_t comm_id = 0;
  const char* comm_name = nullptr;
  void* context = nullptr;
  // The channels on which collectives leave and enter the node through this rank.
  host::Channels net_channels = 0;
  int32_t world_rank = 0;
  int32_t rank = 0;
  // The ranks that it sends to and receives from on those channels.
  int32_t send_peer = 0;
  int32_t recv_peer = 0;
  bool is_profiled = false;
};

// The timing settings that apply to every action.
struct Pace {
  int64_t call_ns = 0;    // The host's time in one NCCL call.
  int64_t launch_ns = 0;  // The time from the end of the call to the kernel's start, on an idle GPU.
  int64_t gap_ns = 0;     // The time between kernels that run back to back.
  double jitter = 0;      // The scale of the noise. At 1, it is that of a healthy job.
  uint64_t seed = 0;
  int32_t run_ahead = 0;  // The number of steps by which the host may lead its GPU.
  bool is_quiet = false;  // The noise is that of a benchmark's loop, and not that of a training job.
};

}  // namespace ncclprof::sim
