// Keeps NCCL itself from hanging or crashing because of the events that the plugin asks for.
//
// From 2.26 to 2.30, the GPU and the host each count the work on a channel. The GPU reports its progress in a ring of
// slots, and NCCL's proxy thread waits for it to write the slot that the host's count names. If the GPU never writes
// that slot, ncclCommDestroy waits for ever. docs/reference/safety.md lists each hazard and its remedy.
//
// "Kernel channels" are NCCL's KernelCh events, which make it poll those slots. An "eager" call or kernel is one that
// runs directly, and not as part of a CUDA graph.
//
// A program may call the plugin in place of NCCL. Such a stand-in gets none of these remedies, unless it imitates a
// particular release.
#pragma once

#include <atomic>
#include <cstdint>

#include "abi/vocabulary.h"
#include "plugin/context.h"
#include "plugin/records.h"
#include "plugin/settings.h"

namespace ncclprof::plugin::safeguards {

// Describes the NCCL library that calls the plugin.
struct Library {
  int abi = 0;
  int64_t version = -1;      // As ncclGetVersion gives it, or negative if that is unknown.
  bool is_real = false;      // False for a stand-in.
  bool has_defects = false;  // True for real NCCL, and for a stand-in that imitates one of its releases.
};

// Returns the events to record for a new communicator, and prepares NCCL for them. Call this and
// the next three functions with the init lock held.
uint32_t choose_events(const Library& library, const abi::Membership& membership, const Settings& settings);
// Gives NCCL the settings on which all ranks must agree, in a process that records nothing.
void agree_with_recording_ranks(int abi_version);
// Marks the ranks of one communicator that this process runs on the same GPU.
void find_ranks_sharing_gpu(Context& added);
// Asks NCCL for a context's events, and for those that the safeguards need. NCCL has one mask for
// the whole process, which other communicators' threads may be reading.
void write_nccl_mask(Context& context);

// Returns the events that a context records, apart from those that the network switch adds.
uint32_t events_of(const Context& context);

// NCCL's threads call the next five functions. None of them locks or allocates.

// Called for each call that is captured into a CUDA graph. It may wait for earlier eager calls.
[[gnu::cold]] void on_capture(Context& context);
// Counts the launch of an eager kernel, if `counts_kernels` is set.
void on_kernel_launch(Context& context);
// Called when NCCL has handed a kernel's operations to its proxy thread, if `counts_kernels` was set.
void on_kernel_enqueued(Context& context, uint32_t first_op);
// Warns if one kernel broadcasts from several roots, which NCCL would have fused if the plugin had not prevented it.
void on_broadcast(Context& context, const IssueRecord& op);
// Warns if one kernel sends different sizes to different peers, or receives them, which can fail in NCCL 2.26 and 2.27.
void on_send_or_receive(Context& context, const IssueRecord& op);

// Set at the process's first capture. Only from then on can NCCL enqueue an eager kernel late.
inline std::atomic<bool> counts_kernels{false};

// Prints the warnings that the functions above have asked for. The writer calls this.
void print_pending_warnings();
void after_fork_in_child();

}  // namespace ncclprof::plugin::safeguards
