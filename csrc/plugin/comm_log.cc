#include "plugin/comm_log.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace ncclprof::plugin {
namespace {

using format::CallLink;
using format::Detail;
using format::Key;

// One anchor is kept from each window of time. The windows start short and double, so that a short job has several.
constexpr int64_t kFirstAnchorWindowNs = 1'000'000;
constexpr int64_t kMaxAnchorWindowNs = 100'000'000;

Outcome outcome_of(Disposition disposition) {
  if (disposition == Disposition::kPaused) {
    return Outcome::kPaused;
  }
  return disposition == Disposition::kSampled ? Outcome::kSampled : Outcome::kTooSmall;
}

TrackedOp tracked(const IssueRecord& record, int64_t number, int64_t seq, int64_t host_ns) {
  return {number, seq, static_cast<int64_t>(record.count), host_ns, record.peer, record.position, record.shape, 0, 0};
}

}  // namespace

// Returns the index of a shape in this segment, and encodes the shape if it is new.
uint32_t CommLog::shape_index(const Shape& shape, uint64_t stream, Name api_dtype, Label label) {
  uint64_t packed = 0;
  static_assert(sizeof shape == sizeof packed);
  std::memcpy(&packed, &shape, sizeof packed);
  const auto [entry, is_new] = shapes_.try_emplace({packed, stream, api_dtype, label.region()});
  if (is_new) {
    format::Fields fields;
    describe(shape, fields);
    fields.text(Key::kApiDtype, names::text(api_dtype)).if_known(Key::kCudaStream, static_cast<int64_t>(stream));
    fields.text(Key::kRegion, labels::path_of(label.region()));
    entry->second = encoder_.shape(fields);
  }
  return entry->second;
}

void CommLog::call(const IssueRecord& record, int64_t call_ns, int thread) {
  thread_ = thread_ < 0 ? thread : thread_;
  last_call_ = unwrap(record.handle.number(), last_call_);
  last_call_ns_ = call_ns;
  if (record.handle.disposition() == Disposition::kRecorded) {
    calls_.push_back({last_call_, call_ns, record, false});
  } else {
    count(outcome_of(record.handle.disposition()), Unit::kOps);
    progress_.issued(tracked(record, 0, format::kUnknown, call_ns), false);
  }
}

// Finds and removes the pending call with this number. Calls mostly arrive in order, so it tries that position
// first.
std::optional<CommLog::PendingCall> CommLog::take_call(int64_t number) {
  const auto matches = [&](const PendingCall& call) { return call.number == number && !call.taken; };
  const auto guess = calls_.empty() ? 0 : static_cast<size_t>(number - calls_.front().number);
  // The search is limited, to keep the writer fast. The call is in the operation's own group, which usually holds at
  // most a send and a receive for each rank.
  constexpr size_t kMaxSearch = 4096;
  const auto end = calls_.begin() + static_cast<std::ptrdiff_t>(std::min(calls_.size(), kMaxSearch));
  PendingCall* call = nullptr;
  if (guess < calls_.size() && matches(calls_[guess])) {
    call = &calls_[guess];
  } else if (const auto found = std::find_if(calls_.begin(), end, matches); found != end) {
    call = &*found;
  } else {
    return std::nullopt;
  }
  call->taken = true;
  const PendingCall taken = *call;
  while (!calls_.empty() && calls_.front().taken) {
    calls_.pop_front();
  }
  return taken;
}

void CommLog::op(const IssueRecord& record, int64_t enqueue_ns, int thread) {
  thread_ = thread_ < 0 ? thread : thread_;
  const int64_t number = op_number(record.handle);
  last_op_ = std::max(last_op_, number);
  const bool has_call = record.parent.kind() == Kind::kCall;
  const bool call_is_recorded = has_call && record.parent.disposition() == Disposition::kRecorded;
  const int64_t call_number = unwrap(record.parent.number(), last_call_);
  const std::optional<PendingCall> call = call_is_recorded ? take_call(call_number) : std::nullopt;
  // If its call is no longer pending, `release_some_calls` has already encoded that call as a record of its own.
  const bool call_stands_alone = call_is_recorded && !call;
  const int64_t unpaired_ns = has_call ? std::max(last_call_ns_, context_->started_ns) : enqueue_ns;
  const int64_t host_ns = call ? call->call_ns : unpaired_ns;
  latest_ns_ = std::max(latest_ns_, host_ns);
  const auto seq = static_cast<int64_t>(record.seq_or_stream);
  progress_.issued(tracked(record, number, seq, host_ns), (context_->mask & abi::kKernelCh) != 0);
  if (has_call && !call_is_recorded) {
    return;  // It was counted with its call.
  }
  if (record.handle.disposition() != Disposition::kRecorded) {
    count(outcome_of(record.handle.disposition()), Unit::kOps);
    // The call is already encoded, so tell the reader to disregard it.
    if (call_stands_alone) {
      detail(Detail::kCancel, {call_number});
      ++pending_cancels_;
    }
    return;
  }

  const Label label = call ? call->record.label : record.label;
  if (std::exchange(step_, label.step()) != label.step()) {
    encoder_.detail(Detail::kStep, {step_});
  }
  format::Op op{};
  op.shape = shape_index(record.shape, call ? call->record.seq_or_stream : UINT64_MAX, record.parent.aux(), label);
  op.position = record.position;
  op.number = number;
  op.seq = seq;
  op.count = static_cast<int64_t>(record.count);
  op.peer = record.peer;
  op.host_ns = host_ns;
  op.user_tag = static_cast<int64_t>(record.user_tag);
  if (has_call) {
    op.link = call ? CallLink::kInline : CallLink::kNumber;
    op.call_number = call_number;
  }
  encoder_.op(op);
  encoded(call_stands_alone ? Unit::kOthers : Unit::kOps);
}

bool CommLog::release_some_calls() {
  constexpr int kMaxCallsAtOnce = 512;
  for (int i = 0; i < kMaxCallsAtOnce && !calls_.empty(); ++i, calls_.pop_front()) {
    const PendingCall& call = calls_.front();
    if (call.taken) {
      continue;
    }
    const IssueRecord& record = call.record;
    encoder_.detail(Detail::kCall,
                    {call.number, shape_index(record.shape, record.seq_or_stream, record.shape.dtype, record.label),
                     call.call_ns, static_cast<int64_t>(record.count), record.peer,
                     static_cast<int64_t>(record.user_tag), record.position, record.label.step()});
    encoded(Unit::kOps);
    if (call.number == last_call_) {
      progress_.issued(tracked(record, 0, format::kUnknown, call.call_ns), false);
    }
  }
  return !calls_.empty();
}

void CommLog::channel(Handle handle, int64_t time) {
  const bool is_end = handle.kind() == Kind::kChannelEnd;
  const int64_t op = op_number(handle);
  const Unit unit = is_end ? Unit::kOthers : Unit::kChannels;
  last_channel_time_ = time;
  if (is_end) {
    progress_.channel_ended(op);
  } else {
    progress_.channel_started(op);
  }
  if (handle.disposition() == Disposition::kRecorded) {
    encoder_.channel(is_end, op, handle.aux(), time);
    encoded(unit);
  } else if (!is_end) {
    count(outcome_of(handle.disposition()), unit);
  }
}

void CommLog::anchor(int64_t host_ns) {
  if (host_ns >= anchor_window_end_ns_) {
    release_anchor();
    anchor_window_ns_ = std::clamp(2 * anchor_window_ns_, kFirstAnchorWindowNs, kMaxAnchorWindowNs);
    anchor_window_end_ns_ = format::plus(host_ns, anchor_window_ns_);
  }
  // The best anchor is the one that NCCL's polling thread saw soonest after the GPU wrote it.
  const auto lag = [](const Anchor& anchor) { return format::minus(anchor.host_ns, anchor.gpu_time); };
  const Anchor candidate{host_ns, last_channel_time_};
  if (!best_anchor_ || lag(candidate) < lag(*best_anchor_)) {
    best_anchor_ = candidate;
  }
}

void CommLog::release_anchor() {
  if (best_anchor_) {
    detail(Detail::kAnchor, {best_anchor_->host_ns, best_anchor_->gpu_time});
    best_anchor_.reset();
    segment_has_anchor_ = true;
  }
}

void CommLog::detail(Detail kind, std::initializer_list<int64_t> values, std::string_view text) {
  encoder_.detail(kind, values, text);
  encoded(Unit::kOthers);
}

void CommLog::collect_drops(DropCounts& dropped, Outcome outcome) {
  for (size_t unit = 0; unit < kUnits; ++unit) {
    if (dropped[unit].load(std::memory_order_relaxed) != 0) {
      count(outcome, static_cast<Unit>(unit), dropped[unit].exchange(0, std::memory_order_relaxed));
      has_new_drops_ = true;
      if (context_ != nullptr) {
        doubtful_op_ = unwrap(context_->n_ops.load(std::memory_order_relaxed), last_op_);
      }
    }
  }
}

void CommLog::take_section(std::string& payload) {
  if (pending_bytes() > 0 && !segment_has_anchor_) {
    release_anchor();
  }
  if (pending_bytes() > 0) {
    encoder_.take_section(number_, payload);
  }
}

void CommLog::count_write_result(bool written) {
  // A cancelled call was counted as written, and then again as left out. If the cancellation reached the disk, take
  // back the first count. Otherwise the call stays in the trace, so take back the second.
  count(written ? Outcome::kWritten : Outcome::kSampled, Unit::kOps, -std::exchange(pending_cancels_, 0));
  for (size_t unit = 0; unit < kUnits; ++unit) {
    const int64_t amount = std::exchange(pending_counts_[unit], 0);
    count(written ? Outcome::kWritten : Outcome::kWriteFailed, static_cast<Unit>(unit), amount);
    if (!written && amount != 0) {
      doubtful_op_ = std::max(doubtful_op_, last_op_);
    }
  }
}

void CommLog::end_segment() {
  encoder_ = {};
  shapes_.clear();
  step_ = format::kUnknown;
  segment_has_anchor_ = false;
}

void CommLog::notice_close() {
  if (context_ != nullptr) {
    noticed_close_ns_ = context_->closed_ns.load(std::memory_order_acquire);
  }
}

std::string CommLog::take_identity(bool always) {
  if (context_ == nullptr) {
    return {};
  }
  const Context& context = *context_;
  format::Fields fields;
  fields.number(Key::kContext, number_).number(Key::kAbi, context.abi);
  fields.number(Key::kMask, context.mask | context.switched_events);
  fields.number(Key::kStartedNs, context.started_ns).if_known(Key::kThread, thread_);
  if (context.identified.load(std::memory_order_acquire)) {
    fields.number(Key::kCommId, static_cast<int64_t>(context.comm_id.load())).text(Key::kName, context.name.data());
    fields.if_known(Key::kRank, context.rank);
  }
  fields.unless_zero(Key::kNRanks, context.n_ranks).unless_zero(Key::kNNodes, context.n_nodes);
  fields.if_known(Key::kDevice, context.gpu.device).text(Key::kGpuUuid, context.gpu.uuid);
  fields.text(Key::kGpuBus, context.gpu.bus).text(Key::kGpuName, context.gpu.name);
  if (is_closed()) {
    fields.number(Key::kClosedNs, closed_ns_);
  }
  const bool changed = std::exchange(reported_identity_, fields.encoded()) != fields.encoded();
  return always || changed ? fields.encoded() : std::string();
}

std::string CommLog::take_counters(bool always) {
  has_new_drops_ = false;
  const bool more_left_out = std::exchange(reported_left_out_, tally_.left_out()) != tally_.left_out();
  const bool newly_closed = std::exchange(reported_close_, is_closed()) != is_closed();
  // If records are being left out, only the counters show how far the work has got.
  const bool moved = progress_.take_changed() && tally_.left_out() > 0;
  if (!always && !more_left_out && !newly_closed && !moved) {
    return {};
  }
  format::Fields fields;
  fields.number(Key::kContext, number_).unless_zero(Key::kDoubtfulOp, doubtful_op_);
  tally_.describe(fields);
  progress_.describe(fields);
  return fields.encoded();
}

}  // namespace ncclprof::plugin
