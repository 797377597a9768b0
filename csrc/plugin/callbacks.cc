#include "plugin/callbacks.h"

#include <cstring>

namespace ncclprof::plugin {
namespace {

// The finalizer of SplitMix64.
uint64_t mix(uint64_t value) {
  value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  value = (value ^ (value >> 27U)) * 0x94D049BB133111EBULL;
  return value ^ (value >> 31U);
}

// Identifies the series that an operation is numbered in: its function, or its sender and receiver. The result is
// the same on every rank of a collective, and for a send and its receive.
uint64_t series_of(const Context& context, const IssueRecord& op) {
  if ((op.shape.flags & format::kP2pFlag) == 0) {
    return op.shape.func < names::kFirstDtype ? op.shape.func : names::kNone;
  }
  const uint64_t self = static_cast<uint32_t>(context.rank.load(std::memory_order_relaxed));
  const uint64_t peer = static_cast<uint32_t>(op.peer);
  return ~(op.shape.func == names::kSend ? (self << 32U) | peer : (peer << 32U) | self);
}

}  // namespace

Handle drop(Handle handle, Unit unit) {
  Context* context = contexts::find(handle);
  // An operation or a channel should have a context, so one that has none is unmatched. Other records may have none.
  DropCounts& of_process = unit == Unit::kOthers ? contexts::dropped : contexts::unmatched;
  (context != nullptr ? context->dropped : of_process)[static_cast<size_t>(unit)].fetch_add(1,
                                                                                            std::memory_order_relaxed);
  return handle.with(Disposition::kDropped);
}

void identify(Context& context, uint64_t comm_id, int rank, const char* name) {
  if (context.identifying.exchange(true, std::memory_order_relaxed)) {
    return;
  }
  context.comm_id.store(comm_id, std::memory_order_relaxed);
  context.rank.store(rank, std::memory_order_relaxed);
  if (name != nullptr) {
    std::memcpy(context.name.data(), name, strnlen(name, context.name.size() - 1));
  }
  context.identified.store(true, std::memory_order_release);
}

bool is_too_small(const Context& context, const IssueRecord& record) {
  // The count of these two functions is for one rank, and their size is that of the whole buffer.
  const bool per_rank = record.shape.func == names::kAllGather || record.shape.func == names::kReduceScatter;
  const uint64_t ranks = per_rank && context.n_ranks > 0 ? static_cast<uint64_t>(context.n_ranks) : 1;
  return record.count * names::element_bytes(record.shape.dtype) * ranks < context.min_bytes;
}

Disposition filter(const Context& context, const IssueRecord& op) {
  if (op.parent.disposition() == Disposition::kTooSmall || is_too_small(context, op)) {
    return Disposition::kTooSmall;
  }
  // Sampling hashes only what all ranks agree on, so they keep the same operations without communicating.
  const uint64_t series = mix(context.comm_id.load(std::memory_order_relaxed) ^ mix(series_of(context, op)));
  return mix(series + op.seq_or_stream) % context.sample == 0 ? Disposition::kRecorded : Disposition::kSampled;
}

void anchor(Handle channel) { record_channel(channel.with(Kind::kAnchor), nullptr); }

}  // namespace ncclprof::plugin
