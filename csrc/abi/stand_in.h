// The interface between our plugin and a stand-in: a program that calls the plugin in place of NCCL. The simulator is
// one. The tape player, which replays a log of real NCCL's calls, is another. NCCL itself never uses this interface.
//
// It lets the stand-in supply the clock and act as many processes, so that the trace is exact. It is private to this
// project: the stand-in and the plugin must come from the same release.
#pragma once

#include <cstdint>

namespace ncclprof::abi {

// Describes a process that a stand-in acts as. Null text and negative numbers mean that the value is unknown.
struct PlayedProcess {
  const char* source;  // Names the stand-in in the trace, such as "simulation" or "replay".
  const char* host;
  const char* run_id;
  int64_t pid;
  int64_t launcher_rank;  // The rank that a launcher such as torchrun or mpirun gave the process.
  int64_t nccl_version;
  int64_t unix_offset_ns;  // Unix time minus the supplied clock.
};

struct StandIn {
  // Makes the plugin read host time from *now_ns, and drain a full buffer instead of dropping records. It then writes
  // only in `flush`, and when it has filled a segment (a piece of the trace that can be read alone). Call this before
  // the first init.
  void (*use_clock)(const int64_t* now_ns);
  // Adds a process that gets trace files of its own, and returns its number, or -1.
  int (*add_process)(const PlayedProcess*);
  // Chooses the process and the GPU (-1 if unknown) for the inits that follow.
  void (*play)(int process, int device);
  // Writes all that is recorded, and a heartbeat, which says that the process's trace is complete up to now. Returns 0
  // or an errno.
  int (*flush)(int process, bool exited);
  // Makes the calling thread find the buffer full, or undoes that.
  void (*set_buffer_full)(bool is_full);
  // Says that the stand-in has the defects of this release of NCCL, so that the plugin guards against them as it
  // would in a real job. Call this before the first init.
  void (*play_release)(int64_t nccl_version);
};

constexpr uint32_t kStandInVersion = 3;
constexpr const char* kStandInSymbol = "ncclProfStandIn";
// The type of that symbol. It returns null if the plugin has a different kStandInVersion.
using StandInEntry = const StandIn* (*)(uint32_t version);

}  // namespace ncclprof::abi
