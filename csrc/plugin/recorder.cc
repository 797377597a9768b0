#include "plugin/recorder.h"

#include <algorithm>
#include <utility>

#include "plugin/detail_callbacks.h"

namespace ncclprof::plugin {
namespace {

using format::Detail;

// Lanes advance together, a slice of about this many records at a time. That keeps an operation
// and its channels close in the file, so that little is orphaned where a trace is cut.
constexpr size_t kSliceRecords = 512;

template <class Backlog, class Take>
void advance(Backlog& backlog, Pool& pool, size_t slice, size_t n_slices, Take take) {
  for (const size_t goal = backlog.total * slice / n_slices; backlog.done < goal; ++backlog.done) {
    take(backlog.reader.pop(pool));
  }
}

template <class Backlog, class Record>
size_t refill(Backlog& backlog, const Lane<Record>& lane) {
  backlog.done = 0;
  backlog.total = backlog.reader.snapshot(lane);
  return backlog.total * sizeof(Record);
}

}  // namespace

Recorder::Recorder(Pool& pool, const Settings& settings)
    : pool_(&pool),
      settings_(&settings),
      transfers_([this](uint32_t context) -> CommLog& { return log_or_own(context); }) {}

int Recorder::add_process(ProcessIdentity process) {
  streams_.push_back(std::make_unique<Stream>(std::move(process), *settings_, clock::now_ns()));
  return static_cast<int>(streams_.size()) - 1;
}

void Recorder::adopt_contexts() {
  const uint32_t limit = contexts::limit.load(std::memory_order_acquire);
  for (auto number = static_cast<uint32_t>(homes_.size()); number < limit; ++number) {
    Home& home = homes_.emplace_back();
    if (Context* context = contexts::all[number].load(std::memory_order_acquire); context != nullptr) {
      home.stream = &stream(context->process);
      home.log = &home.stream->add(number, context);
    }
  }
}

CommLog* Recorder::find_log(uint32_t context) {
  if (context >= homes_.size() || homes_[context].log == nullptr) {
    return nullptr;
  }
  const Home& home = homes_[context];
  if (home.log->is_retired()) {
    return nullptr;
  }
  if (touched_.empty() || touched_.back() != home.stream) {
    touched_.push_back(home.stream);
  }
  return home.log;
}

CommLog& Recorder::log_or_own(uint32_t context) {
  if (CommLog* log = find_log(context); log != nullptr) {
    return *log;
  }
  Stream* home = context < homes_.size() ? homes_[context].stream : nullptr;
  touched_.push_back(home != nullptr ? home : streams_.front().get());
  return touched_.back()->own_log();
}

// Children before parents, so that whatever a record refers to is in the same drain or an earlier one.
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
    homes_[log->number()].log = nullptr;
  }
  for (const auto& log : stream.logs()) {
    log->notice_close();
  }
}

size_t Recorder::drain() {
  // A callback reads the clock just before it commits its record.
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
      advance(sources_[i].channels, *pool_, slice, n_slices_, [&](const ChannelRecord& record) { take(record); });
    }
    for (const size_t i : busy_sources_) {
      advance(sources_[i].details, *pool_, slice, n_slices_, [&](const DetailRecord& record) { take(record); });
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
    // No thread pointer is odd, so no thread takes the slot for its own.
    if ((issues.reader.holds_chunk() || channels.reader.holds_chunk() || details.reader.holds_chunk()) &&
        producers::hold_vacant(slot, 1)) {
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
            [&](const IssueRecord& record) { take(record, thread); });
  }
  return true;
}

void Recorder::wait_for(Handle op) {
  for (const CommLog* log = find_log(op.context()); log != nullptr && !log->has_seen(op) && advance_issues();
       log = find_log(op.context())) {
    write_full_segments();
  }
}

void Recorder::write_full_segments() {
  for (Stream* stream : touched_) {
    stream->flush_if_full();
  }
  touched_.clear();
}

void Recorder::release(Stream& stream, bool changed_transfers_too) {
  transfers_.write_open(changed_transfers_too);
  write_full_segments();
  for (const auto& log : stream.logs()) {
    if (Context* context = log->context(); context != nullptr) {
      log->collect_drops(context->dropped, Outcome::kBufferFull);
    }
  }
  stream.own_log().collect_drops(contexts::homeless, Outcome::kUnmatched);
  stream.own_log().collect_drops(contexts::dropped, Outcome::kBufferFull);
  stream.release_calls(drained_until_ns_);
}

void Recorder::take(const IssueRecord& record, int thread) {
  CommLog* log = find_log(record.handle.context());
  if (log == nullptr) {
    const bool is_first = record.handle.kind() == Kind::kCall || record.parent.kind() != Kind::kCall;
    log_or_own(record.handle.context()).count(Outcome::kUnmatched, is_first ? Unit::kOps : Unit::kOthers);
  } else if (record.handle.kind() == Kind::kCall) {
    log->call(record, clock_.to_ns(record.ticks), thread);
  } else {
    log->op(record, clock_.to_ns(record.ticks), thread);
  }
}

void Recorder::take(const ChannelRecord& record) {
  const Kind kind = record.handle.kind();
  if (kind == Kind::kChannel) {
    wait_for(record.handle);
  }
  CommLog* log = find_log(record.handle.context());
  if (log == nullptr) {
    log_or_own(record.handle.context())
        .count(Outcome::kUnmatched, kind == Kind::kChannel ? Unit::kChannels : Unit::kOthers);
  } else if (kind == Kind::kAnchor) {
    log->anchor(clock_.to_ns(record.time));
  } else {
    log->channel(record.handle, log->has_gpu_timer() ? static_cast<int64_t>(record.time) : clock_.to_ns(record.time));
  }
}

void Recorder::take(const DetailRecord& record) {
  const Kind kind = record.handle.kind();
  const bool starts = record.state == DetailRecord::kStart;
  const int64_t id = unwrap(record.handle.number(), last_detail_);
  last_detail_ = starts ? id : last_detail_;
  const int64_t time = kind == Kind::kPhase ? static_cast<int64_t>(record.time) : clock_.to_ns(record.time);
  const auto value = static_cast<int64_t>(record.value);
  CommLog& log = log_or_own(record.handle.context());
  if (kind == Kind::kTransfer) {
    transfers_.on_transfer(record, id, time);
  } else if (kind == Kind::kStep) {
    transfers_.on_step(record, id, time);
  } else if (kind == Kind::kNetRequest) {
    transfers_.on_request(record, id, time);
  } else if (kind == Kind::kPhase && starts) {
    const char* name = names::text(record.name);
    log.detail(Detail::kPhaseStart, {id, log.op_number(record.parent), record.channel, record.variety, time},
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
