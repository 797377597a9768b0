#include "plugin/stream.h"

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <tuple>
#include <utility>

#include "plugin/clock.h"
#include "plugin/system.h"

namespace ncclprof::plugin {
namespace {

using format::BlockKind;
using format::Key;

// The usual size of a segment. It is small enough that the last segments of a thousand processes open in seconds.
constexpr size_t kSegmentBytes = 64U << 10U;
// A segment grows to this many times the blocks that it repeats, which keeps those to 3% of it.
constexpr size_t kSegmentPerPreamble = 32;
constexpr size_t kMaxSegmentBytes = format::kMaxPayloadBytes / 2;
// The bytes that the reserve file holds for each communicator.
constexpr size_t kReservePerComm = 640;
// Beyond this many communicators, closed ones are summed even if the disk has not taken their counters.
constexpr size_t kMaxLogsWhileFailing = 256;

std::string file_stem(const ProcessIdentity& process, int64_t token) {
  std::string host = process.host.substr(0, 64);
  std::replace_if(host.begin(), host.end(), [](char c) { return c == '/' || c <= ' ' || c > '~'; }, '_');
  std::array<char, 17> hex{};
  std::ignore = std::snprintf(hex.data(), hex.size(), "%016" PRIx64, static_cast<uint64_t>(token));
  return host + "-" + std::to_string(process.pid) + "-" + hex.data();
}

// Returns whether the plugin's caller is a simulation or a replay that supplies the clock, and not NCCL.
bool has_stand_in_host() { return clock::supplied_ns != nullptr; }

}  // namespace

Stream::Stream(ProcessIdentity process, const Settings& settings, int64_t started_ns)
    : process_(std::move(process)),
      settings_(&settings),
      token_(static_cast<int64_t>(random_token())),
      started_ns_(started_ns),
      parts_(settings.dir, file_stem(process_, token_), settings.max_disk),
      begin_ns_(started_ns),
      segment_limit_(std::min<size_t>(kSegmentBytes, parts_.part_bytes())) {
  add(0, nullptr);
}

CommLog& Stream::add(uint32_t number, Context* context) {
  // A stream that has written nothing yet starts at the time of its first communicator.
  if (context != nullptr && logs_.size() == 1 && segment_ == 0 && segment_bytes_ == 0) {
    started_ns_ = begin_ns_ = context->started_ns;
  }
  return *logs_.emplace_back(std::make_unique<CommLog>(number, context));
}

bool Stream::has_open_comms() const {
  return std::any_of(logs_.begin() + 1, logs_.end(), [](const auto& log) { return !log->is_closed(); });
}

bool Stream::has_closing_comms() const {
  return std::any_of(logs_.begin(), logs_.end(), [](const auto& log) { return log->is_closing(); });
}

void Stream::release_calls(int64_t now_ns) {
  for (size_t i = 0; i < logs_.size(); ++i) {
    if (logs_[i]->release_some_calls()) {
      flush(now_ns);
      i = 0;  // Start again, because a flush may remove logs. Log 0 is skipped, and has no calls.
    }
  }
}

void Stream::flush_if_full() {
  size_t bytes = segment_bytes_;
  int64_t latest_ns = begin_ns_;
  for (const auto& log : logs_) {
    bytes += log->pending_bytes();
    latest_ns = std::max(latest_ns, log->latest_ns());
  }
  if (bytes >= segment_limit_) {
    flush(latest_ns);
  }
}

int64_t Stream::unix_offset_ns() const {
  return has_stand_in_host() ? process_.unix_offset_ns : clock::unix_ns() - clock::now_ns();
}

format::Fields Stream::describe_process() const {
  format::Fields fields;
  fields.number(Key::kStream, token_).number(Key::kSegment, segment_).if_known(Key::kPreviousCrc, previous_crc_);
  fields.number(Key::kBeginNs, begin_ns_).number(Key::kUnixNs, format::plus(begin_ns_, unix_offset_ns()));
  fields.number(Key::kStartedNs, started_ns_).text(Key::kSource, process_.source);
  fields.text(Key::kHost, process_.host).text(Key::kClockId, process_.clock_id).if_known(Key::kPid, process_.pid);
  fields.text(Key::kRunId, process_.run_id)
      .text(Key::kJobId, process_.job_id)
      .if_known(Key::kAttempt, process_.attempt);
  fields.if_known(Key::kLauncherRank, process_.launcher_rank).if_known(Key::kLauncherSize, process_.launcher_size);
  fields.if_known(Key::kNcclVersion, process_.nccl_version).text(Key::kPluginVersion, NCCL_PROF_VERSION);
  fields.number(Key::kSample, static_cast<int64_t>(settings_->sample));
  fields.number(Key::kMinBytes, static_cast<int64_t>(settings_->min_bytes));
  fields.unless_zero(Key::kEvictedParts, parts_.evicted()).bytes(Key::kWarnings, warnings_so_far());
  return fields;
}

format::Fields Stream::describe_heartbeat(int64_t now_ns, bool exited) const {
  format::Fields fields;
  fields.number(Key::kNowNs, now_ns).number(Key::kUnixNs, format::plus(now_ns, unix_offset_ns()));
  fields.unless_zero(Key::kEvictedParts, parts_.evicted());
  if (exited) {
    fields.number(Key::kExited, 1).bytes(Key::kWarnings, warnings_so_far());
  }
  return fields;
}

void Stream::add_comms(format::BlockWriter& blocks, std::string& out, bool always, bool counters) {
  for (const auto& log : logs_) {
    if (const std::string identity = log->take_identity(always); !identity.empty()) {
      blocks.add(out, BlockKind::kComm, identity);
    }
    if (const std::string fields = counters ? log->take_counters(always) : ""; !fields.empty()) {
      blocks.add(out, BlockKind::kCounters, fields);
    }
  }
}

// Returns the blocks that must come first in this write: a segment's opening, and any changed identities or
// counters.
std::string Stream::begin_write(size_t expected_bytes, bool counters) {
  std::string out;
  const bool opens_segment = segment_bytes_ == 0;
  if (opens_segment) {
    parts_.before_segment(expected_bytes + segment_limit_);
    blocks_.begin_segment(out);
    blocks_.add(out, BlockKind::kProcess, describe_process().encoded());
  }
  add_comms(blocks_, out, opens_segment, counters || opens_segment);
  if (opens_segment) {
    segment_limit_ = std::min<size_t>(std::clamp(kSegmentPerPreamble * out.size(), kSegmentBytes, kMaxSegmentBytes),
                                      parts_.part_bytes());
  }
  return out;
}

void Stream::report_write_problems(int error) {
  if (error != 0 && first_error_ == 0) {
    first_error_ = error;
    if (!has_stand_in_host()) {  // A stand-in gets the error code, and reports it itself.
      warn("cannot write to " + parts_.dir() + ": " + describe_errno(error) +
           ". The job goes on; what cannot be written is dropped and counted.");
    }
  }
  if (parts_.evicted() > 0 && !std::exchange(warned_of_cap_, true) && !has_stand_in_host()) {
    warn("the trace has reached NCCL_PROF_MAX_DISK (" + std::to_string(settings_->max_disk) +
         " bytes a process), so its oldest data is being dropped.");
  }
}

bool Stream::write(const std::string& out, int64_t now_ns) {
  const uint32_t crc = blocks_.crc();
  const int error = parts_.append(out);
  report_write_problems(error);
  if (has_stand_in_host()) {
    parts_.close_file();  // A simulation has more streams than a process may have descriptors.
  } else if (error == 0) {
    if (failing_) {
      parts_.remove_reserve();
    }
    parts_.grow_reserve(logs_.size() * kReservePerComm);
  }
  failing_ = error != 0;
  if (!failing_) {
    segment_bytes_ += out.size();
    last_crc_ = crc;
  }
  for (const auto& log : logs_) {
    log->count_write_result(!failing_);
  }
  // A failure ends the segment, because later records cannot be encoded as differences from lost ones.
  if (failing_ || segment_bytes_ >= segment_limit_) {
    end_segment(now_ns);
    // A closed communicator stays until its last counters are written. Until then, the reserve repeats them.
    if (!failing_ || logs_.size() > kMaxLogsWhileFailing) {
      retire_closed();
    }
  }
  return !failing_;
}

void Stream::abandon_segment() {
  for (const auto& log : logs_) {
    log->count_write_result(false);
  }
  end_segment(begin_ns_);
}

void Stream::end_segment(int64_t now_ns) {
  if (std::exchange(segment_bytes_, 0) > 0) {
    ++segment_;
    previous_crc_ = last_crc_;
  }
  begin_ns_ = now_ns;
  for (const auto& log : logs_) {
    log->end_segment();
  }
}

void Stream::retire_closed() {
  const auto kept =
      std::stable_partition(logs_.begin(), logs_.end(), [](const auto& log) { return !log->is_finished(); });
  retired_.reserve(retired_.size() + logs_.size());
  for (auto log = kept; log != logs_.end(); ++log) {
    (*log)->retire_into(process_log());
    retired_.push_back(std::move(*log));
  }
  logs_.erase(kept, logs_.end());
}

void Stream::flush(int64_t now_ns) {
  std::string events;
  format::put_int(events, format::minus(now_ns, begin_ns_));
  const size_t empty_size = events.size();
  for (const auto& log : logs_) {
    log->take_section(events);
  }
  const bool has_events = events.size() > empty_size;
  if (!has_events && (failing_ || (segment_bytes_ == 0 && segment_ > 0))) {
    return;
  }
  // Write the counts of dropped records at once, so that a kill cannot hide them. The counts of filtered records
  // can wait for the next heartbeat.
  const bool lost = std::any_of(logs_.begin(), logs_.end(), [](const auto& log) { return log->has_new_drops(); });
  std::string out = begin_write(events.size(), lost);
  if (has_events) {
    blocks_.add(out, BlockKind::kEvents, events);
  }
  if (!out.empty() && !write(out, now_ns)) {
    write_reserve(now_ns, false);
  }
}

void Stream::restart_if_deleted(int64_t now_ns) {
  if (!parts_.restart_if_deleted()) {
    return;
  }
  end_segment(now_ns);
  if (!std::exchange(warned_of_deletion_, true)) {
    warn("the trace in " + parts_.dir() + " was deleted or moved while the job ran. Recording starts again there.");
  }
}

void Stream::write_heartbeat(int64_t now_ns, bool exited) {
  for (const auto& log : logs_) {
    log->release_anchor();
  }
  flush(now_ns);
  for (const auto& log : logs_) {
    log->drained();
  }
  // A job that has finished with NCCL may have deleted the folder on purpose, and should not get it back.
  if (!exited && has_open_comms() && !has_stand_in_host()) {
    restart_if_deleted(now_ns);
  }
  std::string out = begin_write(0, true);
  blocks_.add(out, BlockKind::kHeartbeat, describe_heartbeat(now_ns, exited).encoded());
  if (!write(out, now_ns)) {
    write_reserve(now_ns, exited);
  } else if (exited || !has_open_comms()) {
    parts_.remove_reserve();
  }
}

// Overwrites the reserve file with a segment that has the current counters and no events.
void Stream::write_reserve(int64_t now_ns, bool exited) {
  if (has_stand_in_host()) {
    return;
  }
  format::BlockWriter blocks;
  std::string out;
  blocks.begin_segment(out);
  blocks.add(out, BlockKind::kProcess, describe_process().number(Key::kReserve, 1).encoded());
  add_comms(blocks, out, true, true);
  blocks.add(out, BlockKind::kHeartbeat, describe_heartbeat(now_ns, exited).encoded());
  parts_.overwrite_reserve(std::move(out));
}

}  // namespace ncclprof::plugin
