#include "plugin/safeguards.h"

#include <array>
#include <cstdlib>
#include <ctime>
#include <string>
#include <utility>

#include "plugin/clock.h"
#include "plugin/network_switch.h"
#include "plugin/shared_memory.h"
#include "plugin/system.h"

namespace ncclprof::plugin::safeguards {
namespace {

constexpr uint32_t kDefaultEvents =
    abi::kColl | abi::kP2p | abi::kCollApi | abi::kP2pApi | abi::kKernelCh | abi::kCeColl;

// These are releases of NCCL, numbered as ncclGetVersion gives them.
constexpr int64_t kMiscountsGraphs = 22602;
constexpr int64_t kFirstThatLeaksOnArm = 22809;
constexpr int64_t kLastThatLeaksOnArm = 22902;
constexpr int64_t kHasSlowChannels = 23102;
#ifdef __aarch64__
constexpr bool kIsArm = true;
#else
constexpr bool kIsArm = false;
#endif

// The wait ends as soon as the GPU reaches an earlier replay. The limit is for a job in which that
// replay waits for something that this thread does after the capture.
constexpr int64_t kMaxCaptureWaitNs = 10'000'000'000;
constexpr timespec kCaptureWaitStep{0, 50'000};

// Callbacks may not print, so they set a bit, and the writer prints the text.
enum Warning : uint8_t { kUnfusedBroadcasts, kUnevenSends, kSharedGpuCapture, kCaptureTooSoon };
constexpr std::array<const char*, 4> kWarningTexts = {
    "this job broadcasts from several roots in one group. NCCL 2.29 and 2.30 would fuse those calls, but that can "
    "hang a profiled job, so the plugin set NCCL_ALLGATHERV_ENABLE=0 and they are not fused. All ranks must agree on "
    "this setting: set it for any rank that runs without the plugin.",
    "this job sends different sizes to several peers in one group. With kernel channels on, NCCL 2.26 and 2.27 can "
    "then fail with \"Proxy append mismatch\" or \"Proxy append out of bounds\". Use NCCL 2.28 or later, or set "
    "NCCL_PROF_EVENTS=-channels.",
    "this job may hang when it replays the CUDA graph that it is capturing. With kernel channels on, ranks "
    "that share a GPU within one process block each other there. Set NCCL_PROF_EVENTS=-channels.",
    "a CUDA graph was captured while earlier NCCL calls were still queued behind a replay. NCCL 2.28 to 2.30 may "
    "then hang in ncclCommDestroy. Synchronize before capturing, or set NCCL_PROF_EVENTS=-channels.",
};

struct State {
  bool checked_release = false;
  std::atomic<bool> is_active{false};  // The caller is real NCCL, or imitates the defects of a release.
  std::atomic<bool> waits_before_capture{false};
  std::atomic<bool> user_insists_on_channels{false};
  std::atomic<bool> unfused_broadcasts{false};
  // This is never cleared: work that ran without channels leaves unwritten slots, which a later poll could wait for.
  std::atomic<bool> channels_are_off{false};
  std::atomic<uint32_t> wanted_warnings{0};
  std::atomic<uint32_t> printed_warnings{0};
} state;

void warn_soon(Warning warning) { state.wanted_warnings.fetch_or(1U << warning, std::memory_order_relaxed); }

// Removes kernel channels from a mask, and their children, the phases. It adds the proxy's operations, since only they
// then show progress.
uint32_t without_channels(uint32_t events) {
  return (events & ~uint32_t{abi::kKernelCh | abi::kKernelPhase}) | abi::kProxyOp;
}

// NCCL has one mask for the whole process, so this affects every communicator.
void turn_channels_off(const std::string& reason) {
  state.channels_are_off = true;
  for (uint32_t number = 1; number < contexts::limit; ++number) {
    if (Context* context = contexts::all[number]; context != nullptr) {
      context->mask &= ~uint32_t{abi::kKernelCh};
    }
  }
  warn("kernel channels are off: " + reason + ", or insist with NCCL_PROF_EVENTS=channels.");
}

// NCCL 2.29 and 2.30 send every Broadcast down a path that raises no events and writes no slot, unless a setting turns
// that path off. NCCL reads the setting at the first Broadcast, which is after init.
//
// This turns the path off, unless the user has chosen a value, and returns whether it is off. It does so even if kernel
// channels are off, because ranks that disagree would run a group of broadcasts in different ways.
bool unfuse_broadcasts() {
  const std::string given = environment("NCCL_ALLGATHERV_ENABLE");
  if (!given.empty()) {
    return std::strtoll(given.c_str(), nullptr, 0) == 0;
  }
  add_to_environment("NCCL_ALLGATHERV_ENABLE=0");
  state.unfused_broadcasts = true;
  if (const std::string plugin = environment("NCCL_ENV_PLUGIN"); !plugin.empty() && plugin != "none") {
    warn(
        "NCCL takes its settings from NCCL_ENV_PLUGIN. That plugin must pass on NCCL_ALLGATHERV_ENABLE=0, or a "
        "Broadcast can make ncclCommDestroy hang.");
  }
  return true;
}

// Deals with the hazards that are known from the release alone.
void check_release(const Library& library, bool wants_channels) {
  const bool fuses_broadcasts = abi::can_fuse_broadcasts(library.abi) && !unfuse_broadcasts();
  if (!wants_channels) {
    return;
  }
  if (fuses_broadcasts && !state.user_insists_on_channels) {
    turn_channels_off(
        "with NCCL_ALLGATHERV_ENABLE on, they can make NCCL 2.29 and 2.30 hang in ncclCommDestroy. Unset it");
  } else if (library.version == kMiscountsGraphs && !state.user_insists_on_channels) {
    turn_channels_off(
        "with them, NCCL 2.26.2 hangs in ncclCommDestroy if the job uses CUDA graphs. Use NCCL 2.26.3 or later");
  } else if (library.version == kHasSlowChannels) {
    warn(
        "on NCCL 2.31.2, kernel channels are reported to slow collectives by 4 to 13% with any profiler. Use "
        "another release, or set NCCL_PROF_EVENTS=-channels.");
  } else if (kIsArm && library.version >= kFirstThatLeaksOnArm && library.version <= kLastThatLeaksOnArm) {
    warn(
        "on Arm, NCCL 2.28.9 to 2.29.2 can lose proxy operations until it hangs, and kernel channels add to those "
        "operations. Use NCCL 2.29.3 or later, or set NCCL_PROF_EVENTS=-channels.");
  }
}

// NCCL enqueues an eager kernel from a CUDA callback if a replay is still queued before it. If a
// capture has begun by then, NCCL counts that kernel twice, and waits for a slot that the GPU never
// writes. The capture's API event comes before NCCL notes the capture, so waiting here prevents it.
void wait_for_eager_kernels(Context& context) {
  Context::Hazards& seen = context.hazards;
  const auto is_waiting = [&] { return static_cast<int32_t>(seen.n_eager_launches - seen.n_eager_enqueues) > 0; };
  for (const int64_t deadline_ns = clock::now_ns() + kMaxCaptureWaitNs; is_waiting();) {
    if (clock::now_ns() > deadline_ns) {
      warn_soon(kCaptureTooSoon);
      state.waits_before_capture = false;
      return;
    }
    nanosleep(&kCaptureWaitStep, nullptr);
  }
  // A kernel that was under way when the counting began may be in only one of the counts.
  seen.n_eager_launches = seen.n_eager_enqueues.load();
}

// Identifies the kernel that runs an operation, by the number of its first operation.
uint32_t kernel_of(const IssueRecord& op) { return op.handle.number() - op.position; }

}  // namespace

uint32_t choose_events(const Library& library, const abi::Membership& membership, const Settings& settings) {
  const uint32_t events = (kDefaultEvents | settings.events_on) & ~settings.events_off & abi::types_of(library.abi);
  const bool wants_channels = (events & abi::kKernelCh) != 0;
  if (library.has_defects && !std::exchange(state.checked_release, true)) {
    state.is_active = true;
    state.user_insists_on_channels = (settings.events_on & abi::kKernelCh) != 0;
    state.waits_before_capture = library.is_real && abi::proxy_polls_channels(library.abi);
    check_release(library, wants_channels);
  }
  if (wants_channels && library.is_real && abi::proxy_polls_channels(library.abi) && !state.user_insists_on_channels &&
      !state.channels_are_off) {
    if (const std::string shortage = shared_memory_shortage(membership); !shortage.empty()) {
      turn_channels_off(shortage);
    }
  }
  return wants_channels && !state.channels_are_off ? events : without_channels(events);
}

void agree_with_recording_ranks(int abi_version) {
  if (abi::can_fuse_broadcasts(abi_version)) {
    unfuse_broadcasts();
  }
}

void find_ranks_sharing_gpu(Context& added) {
  if (!state.is_active || added.gpu.uuid.empty()) {
    return;
  }
  contexts::for_each_recent([&](Context& other) {
    if (other.comm_id == added.comm_id && other.rank != added.rank && other.gpu.uuid == added.gpu.uuid) {
      added.hazards.shares_gpu = other.hazards.shares_gpu = true;
    }
  });
}

uint32_t events_of(const Context& context) {
  return state.channels_are_off ? without_channels(context.mask) : context.mask.load();
}

void write_nccl_mask(Context& context) {
  const auto wanted = [&] {
    const uint32_t events = events_of(context) | network_switch::added_events(context);
    return static_cast<int>(events | (counts_kernels ? uint32_t{abi::kKernelLaunch} : 0U));
  };
  // A callback on another thread may change what is wanted meanwhile, and that must not be undone.
  while (context.nccl_mask != nullptr && __atomic_load_n(context.nccl_mask, __ATOMIC_SEQ_CST) != wanted()) {
    __atomic_store_n(context.nccl_mask, wanted(), __ATOMIC_SEQ_CST);
  }
}

void on_capture(Context& context) {
  context.hazards.n_calls_at_capture = context.n_calls.load();
  if ((context.mask & abi::kKernelCh) == 0) {
    return;
  }
  if (context.hazards.shares_gpu) {
    warn_soon(kSharedGpuCapture);
  }
  if (state.waits_before_capture) {
    counts_kernels = true;
    write_nccl_mask(context);
    wait_for_eager_kernels(context);
  }
}

void on_kernel_launch(Context& context) {
  // Captured calls are not counted in `n_calls`, so it has moved only if the latest call was eager.
  if (counts_kernels && context.n_calls != context.hazards.n_calls_at_capture) {
    ++context.hazards.n_eager_launches;
  }
}

void on_kernel_enqueued(Context& context, uint32_t first_op) {
  if (context.hazards.first_op_of_replay != first_op) {
    ++context.hazards.n_eager_enqueues;
  }
}

void on_broadcast(Context& context, const IssueRecord& op) {
  Context::Hazards& seen = context.hazards;
  const bool same_kernel = seen.broadcast_kernel.exchange(kernel_of(op)) == kernel_of(op);
  if (seen.broadcast_root.exchange(op.peer) != op.peer && same_kernel && state.unfused_broadcasts) {
    warn_soon(kUnfusedBroadcasts);
  }
}

// NCCL 2.26 and 2.27 merge the polls of sends that share a channel, and fail if those sends use
// different protocols, as a small and a large one do. This can only be warned about. The plugin
// learns of a kernel too late to protect it, and turning channels off in the middle of a job makes
// ncclCommDestroy hang if the job captures CUDA graphs both before and after.
void on_send_or_receive(Context& context, const IssueRecord& op) {
  if (op.peer == context.rank || (context.mask & abi::kKernelCh) == 0 || !state.is_active) {
    return;
  }
  Context::Hazards::Transfer& previous = context.hazards.transfers[op.shape.func == names::kSend ? 1 : 0];
  const uint64_t bytes = op.count * names::element_bytes(op.shape.dtype);
  const bool same_kernel = previous.kernel.exchange(kernel_of(op)) == kernel_of(op);
  const bool other_peer = previous.peer.exchange(op.peer) != op.peer;
  if (previous.bytes.exchange(bytes) != bytes && other_peer && same_kernel) {
    warn_soon(kUnevenSends);
  }
}

void print_pending_warnings() {
  const uint32_t wanted = state.wanted_warnings.load(std::memory_order_relaxed);
  const uint32_t pending = wanted & ~state.printed_warnings.fetch_or(wanted);
  for (size_t warning = 0; warning < kWarningTexts.size(); ++warning) {
    if ((pending & (1U << warning)) != 0) {
      warn(kWarningTexts[warning]);
    }
  }
}

void after_fork_in_child() {
  new (&state) State;
  counts_kernels = false;
}

}  // namespace ncclprof::plugin::safeguards
