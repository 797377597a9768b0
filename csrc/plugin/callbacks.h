// The callbacks for collectives, sends, receives and their channels. They run on NCCL's threads.
//
// These are the plugin's hot paths. The usual path fills in one record and returns, and it never locks, allocates or
// makes a system call.
//
// NCCL reports one operation as a chain of events, and each gets the handle of the one before as its parent:
// - A call is the application's API call. NCCL reports calls from ABI v5 on.
// - An operation ("op") is that call when NCCL enqueues it. NCCL's Group event marks the kernel that will run it.
// - A channel event gives the start and the end of the operation on one channel of the GPU.
//
// Each `begin_` function returns the handle for the new event. The writer, which is the plugin's own thread, joins the
// records later. The calls to `safeguards` watch for the cases in which profiling can make NCCL itself hang or fail.
#pragma once

#include <cstdint>

#include "abi/vocabulary.h"
#include "format/events.h"
#include "plugin/buffer.h"
#include "plugin/clock.h"
#include "plugin/context.h"
#include "plugin/engine.h"
#include "plugin/network_switch.h"
#include "plugin/safeguards.h"

namespace ncclprof::plugin {

// The handle for an event that is not recorded. It is not null, because NCCL may skip a null handle's children.
constexpr Handle kIgnored{Kind::kIgnored, 0};

// An anchor pairs a GPU time with the host's time, so that the reader can align the two clocks. Reading the host's
// clock costs as much as the rest of a callback, so anchors are rare. Normally one is due when the GPU's timer has
// advanced by the long interval since the last. The short interval applies instead at the ends of a communicator's
// first kFirstOpsAnchored operations, and after those at the end of one operation in every kOpsPerAnchor.
constexpr uint64_t kLongAnchorIntervalNs = 20'000'000;
constexpr uint64_t kShortAnchorIntervalNs = 250'000;
constexpr uint32_t kFirstOpsAnchored = 64;
constexpr uint32_t kOpsPerAnchor = 7;  // A prime, so that it seldom picks the same operations in every loop of a job.

// The place in a queue where a callback may write its next record.
template <class Record>
struct Reservation {
  RecordQueue<Record>* queue;
  Record* record;  // Null if there is no room.
};

// Handles the rare cases of `claim`: the thread is new or not in its preferred slot, or its chunk is full.
template <class Record>
[[gnu::noinline, gnu::cold]] Reservation<Record> claim_slowly(RecordQueue<Record> Producer::* which) {
  Engine* running = engine.load(std::memory_order_acquire);
  Producer* producer = running != nullptr ? producers::find_or_adopt() : nullptr;
  if (producer == nullptr) {
    return {};
  }
  RecordQueue<Record>& queue = producer->*which;
  if (queue.has_room()) {
    return {&queue, queue.claim()};
  }
  Chunk* chunk = running->take_chunk(/*optional=*/std::is_same_v<Record, DetailRecord>);
  return {&queue, chunk != nullptr ? queue.extend(chunk) : nullptr};
}

// Reserves the next record in one of this thread's queues. The caller fills it in and commits it.
template <class Record>
[[gnu::always_inline]] inline Reservation<Record> claim(RecordQueue<Record> Producer::* which) {
  if (Producer* producer = producers::find_in_preferred_slot(); producer != nullptr && (producer->*which).has_room()) {
    return {&(producer->*which), (producer->*which).claim()};
  }
  return claim_slowly(which);
}

// Prefetches the memory of later records. The next operation's atomic addition waits until its call's record is
// stored, and would otherwise wait for a cache miss. A prefetch past the end of a chunk is harmless.
[[gnu::always_inline]] inline void prefetch_after(const IssueRecord* record) {
  constexpr size_t kLineBytes = 64;
  for (const size_t line : {3, 4, 5}) {
    __builtin_prefetch(reinterpret_cast<const char*>(record) + (line * kLineBytes), /*rw=*/1);
  }
}

// Counts a lost record. Returns its handle marked as dropped, so that its children are dropped too.
[[gnu::cold]] Handle drop(Handle handle, Unit unit);
// Stores the communicator's identity in the context. Only the first call has an effect.
[[gnu::cold]] void identify(Context& context, uint64_t comm_id, int rank, const char* name);
// Decides whether an operation is recorded, by NCCL_PROF_MIN_BYTES and NCCL_PROF_SAMPLE. Every rank comes to the same
// answer.
[[gnu::cold]] Disposition filter(const Context& context, const IssueRecord& op);
[[gnu::cold]] bool is_too_small(const Context& context, const IssueRecord& record);
// Records the host's time as an anchor for the channel record that was just written.
void anchor(Handle channel);

// Adds one to a counter, and returns its previous value.
[[gnu::always_inline]] inline uint32_t atomic_increment(std::atomic<uint32_t>& counter) {
  return counter.fetch_add(1, std::memory_order_relaxed);
}

// Adds one to a count of API calls, and returns its previous value. NCCL allows only one thread at a time to call a
// communicator, so this needs no atomic addition, which would wait for all earlier stores.
[[gnu::always_inline]] inline uint32_t increment_call_count(std::atomic<uint32_t>& counter) {
  const uint32_t before = counter.load(std::memory_order_relaxed);
  counter.store(before + 1, std::memory_order_relaxed);
  return before;
}

// Handles a Group event. It writes no record: the handle holds the number of the kernel's first operation.
[[gnu::always_inline]] inline Handle begin_kernel(Handle owner) {
  const Context* context = contexts::find(owner);
  if (context == nullptr) {
    return kIgnored;
  }
  const bool is_counted = safeguards::counts_kernels.load(std::memory_order_relaxed);
  return {Kind::kKernel, owner.context(), context->n_ops.load(std::memory_order_relaxed) + 1,
          static_cast<uint8_t>(is_counted)};
}

// Records an API call. `owner` is the handle of its communicator's context.
[[gnu::always_inline]] inline Handle begin_call(Handle owner, const abi::Event& event, bool is_p2p) {
  Context* context = contexts::find(owner);
  if (context == nullptr) {
    return kIgnored;
  }
  const Name dtype = names::of(event.dtype);
  if (!likely(!event.captured)) {
    safeguards::on_capture(*context);
    // A captured call does not run now, so it gets no record. Its replays need only its data type, which is in the
    // handle.
    return {Kind::kCapturedCall, owner.context(), 0, dtype};
  }
  const Name func = names::of(event.func);
  Handle handle(Kind::kCall, owner.context(), increment_call_count(context->n_calls) + 1, dtype);
  const uint32_t seq = increment_call_count(context->n_calls_by_func[func < names::kFirstDtype ? func : names::kNone]);

  const auto [queue, record] = claim(&Producer::issues);
  if (record == nullptr) {
    return drop(handle, Unit::kOps);
  }
  record->ticks = clock::ticks();
  record->count = event.count;
  record->seq_or_stream = reinterpret_cast<uint64_t>(event.stream);
  record->user_tag = event.user_tag;
  record->peer = is_p2p ? -1 : event.peer;
  record->position = seq;
  record->shape = {func, dtype, 0, 0, 0, 0, 0, static_cast<uint8_t>(is_p2p ? format::kP2pFlag : 0)};
  record->label = labels::current();
  if (!likely(!record->label.is_paused())) {
    handle = handle.with(Disposition::kPaused);
  } else if (context->min_bytes != 0 && is_too_small(*context, *record)) {
    handle = handle.with(Disposition::kTooSmall);
  }
  record->handle = handle;
  queue->commit(record);
  return handle;
}

// Numbers the sends to a peer, or the receives from it. NCCL gives sequence numbers only to collectives.
[[gnu::always_inline]] inline uint64_t next_p2p_seq(Context& context, int peer, bool is_send) {
  return static_cast<uint32_t>(peer) < context.n_peers
             ? atomic_increment(context.peer_counts[(2 * static_cast<size_t>(peer)) + (is_send ? 1 : 0)])
             : static_cast<uint64_t>(format::kUnknown);
}

// Records an operation that NCCL has enqueued. `kind` is kP2pFlag, kCopyEngineFlag, or 0 for any other collective.
template <int V>
[[gnu::always_inline]] inline Handle begin_op(Handle owner, const abi::Event& event, unsigned kind) {
  Context* context = contexts::find(owner);
  if (context == nullptr) {
    return drop(Handle(Kind::kOp, 0), Unit::kOps);
  }
  if (!abi::init_has_identity(V) && !context->identified.load(std::memory_order_relaxed)) {
    identify(*context, event.comm_id, event.rank, event.comm_name);
  }
  network_switch::apply_if_changed(*context);
  Handle handle(Kind::kOp, owner.context(), atomic_increment(context->n_ops) + 1);
  const Name func = names::of(event.func);
  const uint64_t seq = kind == format::kP2pFlag ? next_p2p_seq(*context, event.peer, func == names::kSend) : event.seq;

  // RCCL may pass garbage as the parent, so accept only a call of this same context.
  Handle call(event.parent);
  const bool is_replay = call.kind() == Kind::kCapturedCall;
  if ((call.kind() != Kind::kCall && !is_replay) || call.context() != owner.context()) {
    call = Handle(Kind::kNone, 0);
  }
  const Handle kernel(event.group);
  if (is_replay) {
    context->hazards.first_op_of_replay.store(kernel.number(), std::memory_order_relaxed);
  }
  if (call.disposition() == Disposition::kDropped) {
    return handle.with(Disposition::kDropped);  // The loss was counted with its call.
  }
  const auto [queue, record] = claim(&Producer::issues);
  if (record == nullptr) {
    return drop(handle, call.kind() == Kind::kCall ? Unit::kOthers : Unit::kOps);
  }
  record->parent = call;
  record->ticks = likely(call.kind() == Kind::kCall) ? 0 : clock::ticks();
  record->count = event.count;
  record->seq_or_stream = seq;
  record->user_tag = event.user_tag;
  record->peer = event.peer;
  record->position = kernel.kind() == Kind::kKernel ? handle.number() - kernel.number() : 0;
  const unsigned flags = kind | (is_replay ? unsigned{format::kReplayFlag} : 0U) |
                         (event.symmetric ? unsigned{format::kSymmetricFlag} : 0U);
  record->shape = {func,
                   names::of(event.dtype),
                   names::of(event.algo),
                   names::of(event.proto),
                   names::of(event.variant),
                   event.n_channels,
                   event.n_warps,
                   static_cast<uint8_t>(flags)};
  record->label = labels::current();
  if (likely(call.kind() == Kind::kCall) ? call.disposition() == Disposition::kPaused : record->label.is_paused()) {
    handle = handle.with(Disposition::kPaused);
  } else if (context->sample != 1 || context->min_bytes != 0) {
    handle = handle.with(filter(*context, *record));
  }
  record->handle = handle;
  if (abi::can_fuse_broadcasts(V) && func == names::kBroadcast) {
    safeguards::on_broadcast(*context, *record);
  } else if (abi::merges_polls(V) && kind == format::kP2pFlag) {
    safeguards::on_send_or_receive(*context, *record);
  }
  queue->commit(record);
  prefetch_after(record);
  return handle;
}

// Records the start or the end of a channel, and returns false if there was no room. If `timer` is null, as in ABI
// versions with no GPU timer, it records the host's time.
[[gnu::always_inline]] inline bool record_channel(Handle handle, const uint64_t* timer) {
  const auto [queue, record] = claim(&Producer::channels);
  if (record == nullptr) {
    return false;
  }
  *record = {handle, timer != nullptr ? *timer : clock::ticks()};
  queue->commit(record);
  return true;
}

// Records an anchor if the GPU's timer has advanced by `interval` since the time in `last`.
[[gnu::always_inline]] inline void anchor_if_due(Handle channel, uint64_t timer, std::atomic<uint64_t> Context::* last,
                                                 uint64_t interval) {
  if (Context* context = contexts::find(channel); context != nullptr) {
    // If NCCL's counts of a channel's work differ between the host and the GPU, it reports the times of an earlier
    // operation. The timer then seems to step back, which is no reason to read the clock. This unsigned comparison
    // therefore ignores a step back of up to this many intervals.
    constexpr uint64_t kMaxIntervalsBack = 64;
    const uint64_t distance = timer - (context->*last).load(std::memory_order_relaxed);
    if (distance + (kMaxIntervalsBack * interval) >= (kMaxIntervalsBack + 1) * interval) {
      (context->*last).store(timer, std::memory_order_relaxed);
      anchor(channel);
    }
  }
}

// Records a channel event on the fast path, as most are. That is allowed if this thread has recently handled an event
// with the same key (the kind, the disposition and the context of `key_source`) on the full path, which is
// `begin_channel` or `end_channel`. Nothing is then left to check, and no anchor is due. Otherwise this records nothing
// and returns false.
[[gnu::always_inline]] inline bool record_channel_fast(FastPath Producer::* which, Handle key_source, Handle handle,
                                                       uint64_t timer) {
  Producer* producer = producers::find_in_preferred_slot();
  if (producer == nullptr || !likely((producer->*which).fast_path_key == key_source.fast_path_key()) ||
      !likely(timer < (producer->*which).until) || !producer->channels.has_room()) {
    return false;
  }
  ChannelRecord* record = producer->channels.claim();
  *record = {handle, timer};
  producer->channels.commit(record);
  return true;
}

// Lets this thread's later events with the same key take the fast path, until the GPU's timer reaches `until`.
[[gnu::always_inline]] inline void enable_fast_path(FastPath Producer::* which, Handle key_source, uint64_t until) {
  if (Producer* producer = producers::find_in_preferred_slot(); producer != nullptr) {
    producer->*which = {key_source.fast_path_key(), until};
  }
}

// Returns the handle for a channel event, which is made from its operation's handle and the channel's number.
[[gnu::always_inline]] inline Handle channel_of(const abi::Event& event) {
  return Handle(event.parent).with(Kind::kChannel).with_aux(event.channel);
}

// Records the start of a channel on the full path.
template <int V>
[[gnu::always_inline]] inline Handle begin_channel(const abi::Event& event) {
  const Handle op(event.parent);
  if (op.kind() != Kind::kOp) {
    drop(Handle(Kind::kChannel, 0), Unit::kChannels);
    return kIgnored;
  }
  const Handle handle = channel_of(event);
  if (op.disposition() == Disposition::kDropped ||
      !record_channel(handle, abi::has_gpu_timer(V) ? &event.timer : nullptr)) {
    return drop(handle, Unit::kChannels);
  }
  if (abi::has_gpu_timer(V)) {
    enable_fast_path(&Producer::starts, op, event.timer + kLongAnchorIntervalNs);
    anchor_if_due(handle, event.timer, &Context::anchored_start, kLongAnchorIntervalNs);
  }
  return handle;
}

// Records the end of a channel on the full path.
[[gnu::always_inline]] inline void end_channel(Handle handle, const uint64_t* timer) {
  if (handle.disposition() == Disposition::kDropped) {
    return;
  }
  if (!record_channel(handle.with(Kind::kChannelEnd), timer)) {
    drop(handle, Unit::kOthers);
  } else if (timer != nullptr) {
    enable_fast_path(&Producer::ends, handle, *timer + kShortAnchorIntervalNs);
    const bool uses_short_interval = handle.number() <= kFirstOpsAnchored || handle.number() % kOpsPerAnchor == 0;
    anchor_if_due(handle, *timer, &Context::anchored_end,
                  uses_short_interval ? kShortAnchorIntervalNs : kLongAnchorIntervalNs);
  }
}

}  // namespace ncclprof::plugin
