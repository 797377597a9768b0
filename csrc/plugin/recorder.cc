#include "plugin/recorder.h"

#include <algorithm>
#include <utility>

#include "plugin/detail_callbacks.h"

namespace ncclprof::plugin {
namespace {

using format::Detail;

// The queues advance together, a slice of about this many records at a time. That keeps an operation and its
// channels close in the file, so that few are separated where a trace is cut.
constexpr size_t kSliceRecords = 512;

// Processes a queue's records up to the end of a slice. Slices are numbered from 1.
template <class Backlog, class Take>
void advance(Backlog& backlog, ChunkPool& pool, size_t slice, size_t n_slices, Take process_record) {
  for (const size_t goal = backlog.total * slice / n_slices; backlog.done < goal; ++backlog.done) {
    process_record(backlog.reader.pop(pool));
  }
}

// Counts the records that are waiting in a queue, and returns their size in bytes.
template <class Backlog, class Record>
size_t refill(Backlog& backlog, const RecordQueue<Record>& queue) {
  backlog.done = 0;
  backlog.total = backlog.reader.snapshot(queue);
  return backlog.total * sizeof(Record);
}

}  // namespace

Recorder::Recorder(ChunkPool& pool, const Settings& settings)
    : pool_(&pool),
      settings_(&settings),
      transfers_([this](uint32_t context) -> CommLog& { return log_or_process_log(context); }) {}

int Recorder::add_process(ProcessIdentity process) {
  streams_.push_back(std::make_unique<Stream>(std::move(process), *settings_, clock::now_ns()));
  return static_cast<int>(streams_.size()) - 1;
}

void Recorder::adopt_contexts() {
  const uint32_t limit = contexts::limit.load(std::memory_order_acquire);
  for (auto number = static_cast<uint32_t>(destinations_.size()); number < limit; ++number) {
    Destination& destination = destinations_.emplace_back();
    if (Context* context = contexts::all[number].load(std::memory_order_acquire); context != nullptr) {
      destination.stream = &stream(context->process);
      destination.log = &destination.stream->add(number, context);
    }
  }
}

CommLog* Recorder::find_log(uint32_t context) {
  if (context >= destinations_.size() || destinations_[context].log == nullptr) {
    return nullptr;
  }
  const Destination& destination = destinations_[context];
  if (destination.log->is_retired()) {
    return nullptr;
  }
  if (modified_streams_.empty() || modified_streams_.back() != destination.stream) {
    modified_streams_.push_back(destination.stream);
  }
  return destination.log;
}

CommLog& Recorder::log_or_process_log(uint32_t context) {
  if (CommLog* log = find_log(context); log != nullptr) {
    return *log;
  }
  Stream* destination = context < destinations_.size() ? destinations_[context].stream : nullptr;
  modified_streams_.push_back(destination != nullptr ? destination : streams_.front().get());
  return modified_streams_.back()->process_log();
}

// Counts the records that this drain will take, and returns their size in bytes. It counts children before parents,
// so that whatever a record refers to is in the same drain or an earlier one.
size_t Recorder::snapshot() {
  size_t bytes = 0;
  for (size_t i = 0; i < sources_.size(); ++i) {
    bytes += refill(sources_[i].details, producers::all[i].details);
  }
  for (size_t i = 0; i < sources_.size(); ++i) {
    bytes += refill(sources_[i].channels, producers::all[i].channels);
  }
  size_t records = 0;
  busy_sources_.clear();
  for (size_t i = 0; i < sources_.size(); ++i) {
    Source& source = sources_[i];
    bytes += refill(source.issues, producers::all[i].issues);
    if (const size_t count = source.issues.total + source.channels.total + source.details.total; count > 0) {
      records += count;
      busy_sources_.push_back(i);
    }
  }
  n_slices_ = (records / kSliceRecords) + 1;
  issue_slice_ = 0;
  return bytes;
}

void Recorder::notice_closes(Stream& stream) {
  adopt_contexts();
  for (const auto& log : stream.take_retired()) {
    destinations_[log->number()].log = nullptr;
  }
  for (const auto& log : stream.logs()) {
    log->notice_close();
  }
}

size_t Recorder::drain() {
  // A callback reads the clock just before it commits its record, so the latest records may not be visible yet.
  constexpr int64_t kCommitMarginNs = 1'000'000;
  drained_until_ns_ = clock::now_ns() - (clock::supplied_ns != nullptr ? 0 : kCommitMarginNs);
  const size_t bytes = snapshot();
  adopt_contexts();
  clock_.calibrate();

  for (size_t slice = 1; slice <= n_slices_; ++slice) {
    if (issue_slice_ < slice) {
      advance_issues();
    }
    for (const size_t i : busy_sources_) {
      advance(sources_[i].channels, *pool_, slice, n_slices_,
              [&](const ChannelRecord& record) { process_record(record); });
    }
    for (const size_t i : busy_sources_) {
      advance(sources_[i].details, *pool_, slice, n_slices_,
              [&](const DetailRecord& record) { process_record(record); });
    }
    write_full_segments();
  }
  reclaim_from_ended_threads();
  return bytes;
}

void Recorder::reclaim_from_ended_threads() {
  for (size_t i = 0; i < sources_.size(); ++i) {
    auto& [issues, channels, details] = sources_[i];
    Producer& slot = producers::all[i];
    // Only a slot whose thread has exited can be acquired. It is held under the value 1: no thread pointer is odd, so
    // no thread mistakes the slot for its own.
    if ((issues.reader.holds_chunk() || channels.reader.holds_chunk() || details.reader.holds_chunk()) &&
        producers::try_acquire(slot, 1)) {
      issues.reader.reclaim(slot.issues, *pool_);
      channels.reader.reclaim(slot.channels, *pool_);
      details.reader.reclaim(slot.details, *pool_);
      producers::release(&slot);
    }
  }
}

bool Recorder::advance_issues() {
  if (issue_slice_ == n_slices_) {
    return false;
  }
  ++issue_slice_;
  for (const size_t i : busy_sources_) {
    const int thread = producers::all[i].thread_id.load(std::memory_order_relaxed);
    advance(sources_[i].issues, *pool_, issue_slice_, n_slices_,
            [&](const IssueRecord& record) { process_record(record, thread); });
  }
  return true;
}

void Recorder::catch_up_to(Handle op) {
  for (const CommLog* log = find_log(op.context()); log != nullptr && !log->has_seen(op) && advance_issues();
       log = find_log(op.context())) {
    write_full_segments();
  }
}

void Recorder::write_full_segments() {
  for (Stream* stream : modified_streams_) {
    stream->flush_if_full();
  }
  modified_streams_.clear();
}

void Recorder::release(Stream& stream, bool changed_transfers_too) {
  transfers_.write_open(changed_transfers_too);
  write_full_segments();
  for (const auto& log : stream.logs()) {
    if (Context* context = log->context(); context != nullptr) {
      log->collect_drops(context->dropped, Outcome::kBufferFull);
    }
  }
  stream.process_log().collect_drops(contexts::unmatched, Outcome::kUnmatched);
  stream.process_log().collect_drops(contexts::dropped, Outcome::kBufferFull);
  stream.release_calls(drained_until_ns_);
}

void Recorder::process_record(const IssueRecord& record, int thread) {
  CommLog* log = find_log(record.handle.context());
  if (log == nullptr) {
    // An operation is counted once, at its first record. That is its call, if it has one.
    const bool is_first = record.handle.kind() == Kind::kCall || record.parent.kind() != Kind::kCall;
    log_or_process_log(record.handle.context()).count(Outcome::kUnmatched, is_first ? Unit::kOps : Unit::kOthers);
  } else if (record.handle.kind() == Kind::kCall) {
    log->call(record, clock_.to_ns(record.ticks), thread);
  } else {
    log->op(record, clock_.to_ns(record.ticks), thread);
  }
}

void Recorder::process_record(const ChannelRecord& record) {
  const Kind kind = record.handle.kind();
  if (kind == Kind::kChannel) {
    catch_up_to(record.handle);
  }
  CommLog* log = find_log(record.handle.context());
  if (log == nullptr) {
    log_or_process_log(record.handle.context())
        .count(Outcome::kUnmatched, kind == Kind::kChannel ? Unit::kChannels : Unit::kOthers);
  } else if (kind == Kind::kAnchor) {
    log->anchor(clock_.to_ns(record.time));
  } else {
    log->channel(record.handle, log->has_gpu_timer() ? static_cast<int64_t>(record.time) : clock_.to_ns(record.time));
  }
}

void Recorder::process_record(const DetailRecord& record) {
  const Kind kind = record.handle.kind();
  const bool starts = record.state == DetailRecord::kStart;
  const int64_t id = unwrap(record.handle.number(), last_detail_);
  last_detail_ = starts ? id : last_detail_;
  const int64_t time = kind == Kind::kPhase ? static_cast<int64_t>(record.time) : clock_.to_ns(record.time);
  const auto value = static_cast<int64_t>(record.value);
  CommLog& log = log_or_process_log(record.handle.context());
  if (kind == Kind::kTransfer) {
    transfers_.on_transfer(record, id, time);
  } else if (kind == Kind::kStep) {
    transfers_.on_step(record, id, time);
  } else if (kind == Kind::kNetRequest) {
    transfers_.on_request(record, id, time);
  } else if (kind == Kind::kPhase && starts) {
    const char* name = names::text(record.name);
    log.detail(Detail::kPhaseStart, {id, log.op_number(record.parent), record.channel, record.subtype, time},
               name != nullptr ? name : "");
  } else if (kind == Kind::kPhase) {
    log.detail(Detail::kPhaseEnd, {id, time});
  } else if (kind == Kind::kLaunch && starts) {
    log.detail(Detail::kLaunchStart, {id, time, value});
  } else if (kind == Kind::kLaunch) {
    log.detail(Detail::kLaunchEnd, {id, time});
  } else {
    log.detail(Detail::kProxyState, {time, record.state, record.value == kNoValue ? format::kUnknown : value});
  }
}

}  // namespace ncclprof::plugin
