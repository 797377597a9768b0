#include "plugin/progress.h"

#include <algorithm>

namespace ncclprof::plugin {
namespace {

using format::Key;

// CUDA queues about a thousand kernels, and a kernel may hold many sends.
constexpr size_t kMaxTracked = 16384;
// NCCL reports a channel's end soon after the next kernel starts. An end that is this many operations late was
// lost.
constexpr int64_t kMaxEndLag = 256;

bool is_finished(const TrackedOp& op) { return op.ended > 0 && op.ended >= op.started; }

void add(format::Fields& counters, Key key, const TrackedOp& op) {
  format::Fields fields;
  describe(op.shape, fields);
  fields.unless_zero(Key::kOp, op.number).if_known(Key::kSeq, op.seq).number(Key::kCount, op.count);
  fields.if_known(Key::kPeer, op.peer).number(Key::kHostNs, op.host_ns);
  fields.number(Key::kChannelsStarted, op.started).number(Key::kChannelsEnded, op.ended);
  counters.bytes(key, fields.encoded());
}

}  // namespace

void describe(const Shape& shape, format::Fields& fields) {
  fields.text(Key::kFunc, names::text(shape.func)).text(Key::kDtype, names::text(shape.dtype));
  fields.text(Key::kAlgo, names::text(shape.algo)).text(Key::kProto, names::text(shape.proto));
  fields.text(Key::kVariant, names::text(shape.variant)).unless_zero(Key::kNChannels, shape.n_channels);
  fields.unless_zero(Key::kNWarps, shape.n_warps).number(Key::kFlags, shape.flags);
}

void ProgressTracker::issued(const TrackedOp& op, bool has_channels) {
  last_issued_ = op;
  changed_ = true;
  if (has_channels && (recent_.empty() || op.number > recent_.back().number)) {
    recent_.push_back(op);
    if (recent_.size() > kMaxTracked) {
      forget_oldest();
    }
  }
}

TrackedOp* ProgressTracker::find_reported_op(int64_t number) {
  changed_ = true;
  if (recent_.empty()) {
    return nullptr;
  }
  // Numbers have gaps only where records were dropped.
  const auto guess = static_cast<size_t>(number - recent_.front().number);
  if (guess < recent_.size() && recent_[guess].number == number) {
    return &recent_[guess];
  }
  const auto found = std::lower_bound(recent_.begin(), recent_.end(), number,
                                      [](const TrackedOp& op, int64_t wanted) { return op.number < wanted; });
  return found != recent_.end() && found->number == number ? &*found : nullptr;
}

void ProgressTracker::forget_oldest() {
  if (is_finished(recent_.front())) {
    last_forgotten_finished_ = recent_.front();
  }
  recent_.pop_front();
}

void ProgressTracker::channel_started(int64_t number) {
  TrackedOp* op = find_reported_op(number);
  if (op == nullptr || ++op->started > 1) {
    return;
  }
  // A communicator's kernels run in order, so the earlier ones are over.
  const int64_t kernel = number - op->position;
  while (recent_.front().number < kernel &&
         (recent_.front().ended >= recent_.front().started || recent_.front().number < kernel - kMaxEndLag)) {
    forget_oldest();
  }
}

void ProgressTracker::channel_ended(int64_t number) {
  if (TrackedOp* op = find_reported_op(number); op != nullptr) {
    ++op->ended;
  }
}

void ProgressTracker::describe(format::Fields& counters) const {
  if (last_issued_) {
    add(counters, Key::kLastIssued, *last_issued_);
  }
  const auto finished = std::find_if(recent_.rbegin(), recent_.rend(), is_finished);
  if (finished != recent_.rend()) {
    add(counters, Key::kLastFinished, *finished);
  } else if (last_forgotten_finished_) {
    add(counters, Key::kLastFinished, *last_forgotten_finished_);
  }
  // Prefer an operation that has a channel still running. Otherwise take the one after the last that finished.
  auto unfinished =
      std::find_if(recent_.begin(), recent_.end(), [](const TrackedOp& op) { return op.started > op.ended; });
  if (unfinished == recent_.end()) {
    unfinished = finished.base();
  }
  if (unfinished != recent_.end()) {
    add(counters, Key::kOldestUnfinished, *unfinished);
  }
}

}  // namespace ncclprof::plugin
