// A Stream is one process's part of the trace. It gathers the records of its communicators into blocks and segments.
//
// A block is a run of bytes with a checksum, and a segment is a series of blocks. Each segment starts by repeating the
// identities and counters of the process and its communicators, so it can be read alone. The counters say how many
// records were written or left out. docs/internals/trace-format.md describes the result.
//
// If a write fails, its records are counted as lost, and the next write starts a new segment. The counters then go to
// the reserve file, whose space on the disk was taken in advance. Only the writer thread uses a Stream.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "format/blocks.h"
#include "plugin/comm_log.h"
#include "plugin/identity.h"
#include "plugin/parts.h"
#include "plugin/settings.h"

namespace ncclprof::plugin {

class Stream {
 public:
  Stream(ProcessIdentity process, const Settings& settings, int64_t started_ns);

  CommLog& add(uint32_t number, Context* context);
  // Returns the log for the records and counts that belong to no communicator.
  CommLog& process_log() { return *logs_.front(); }
  [[nodiscard]] const std::vector<std::unique_ptr<CommLog>>& logs() const { return logs_; }
  [[nodiscard]] bool has_open_comms() const;
  // Returns whether a communicator was finalized, and the trace does not say so yet.
  [[nodiscard]] bool has_closing_comms() const;

  // Flushes if the segment has reached its size. This happens during a drain, so it uses the latest operation's
  // time.
  void flush_if_full();
  // Encodes the calls whose operations have not arrived, so that a call that hangs appears in the trace.
  void release_calls(int64_t now_ns);
  // Writes the records so far, and whatever else has changed.
  void flush(int64_t now_ns);
  // Flushes, and adds a heartbeat, which says that everything before `now_ns` is written or counted.
  void write_heartbeat(int64_t now_ns, bool exited);
  // Returns the logs of closed communicators that segments no longer repeat. Their counts are now in `process_log`.
  std::vector<std::unique_ptr<CommLog>> take_retired() { return std::exchange(retired_, {}); }
  // Discards the unwritten records after an exception, which may have left one incomplete. It allocates nothing.
  void abandon_segment();
  // Makes the data visible to other hosts. NFS may report a full disk only at this point.
  void sync() { report_write_problems(parts_.sync()); }
  // Returns the errno of the first write that failed, or 0.
  [[nodiscard]] int first_error() const { return first_error_; }

 private:
  [[nodiscard]] int64_t unix_offset_ns() const;
  [[nodiscard]] format::Fields describe_process() const;
  [[nodiscard]] format::Fields describe_heartbeat(int64_t now_ns, bool exited) const;
  // Appends each log's identity, and with `counters` its counters too. Without `always`, it skips unchanged ones.
  void add_comms(format::BlockWriter& blocks, std::string& out, bool always, bool counters);
  std::string begin_write(size_t expected_bytes, bool counters);
  // Appends blocks to the file, and ends the segment if it is full or the write fails. Returns whether it succeeded.
  bool write(const std::string& out, int64_t now_ns);
  void end_segment(int64_t now_ns);
  void restart_if_deleted(int64_t now_ns);
  // Adds the counts of the finished communicators to `process_log`, so that later segments need not repeat them.
  void retire_closed();
  void write_reserve(int64_t now_ns, bool exited);
  void report_write_problems(int error);

  ProcessIdentity process_;
  const Settings* settings_;
  int64_t token_;  // A random number that identifies this stream, in its file names and its segments.
  int64_t started_ns_;
  PartFiles parts_;
  std::vector<std::unique_ptr<CommLog>> logs_;
  std::vector<std::unique_ptr<CommLog>> retired_;

  format::BlockWriter blocks_;
  int64_t segment_ = 0;        // The number of the current segment.
  int64_t begin_ns_;           // When the current segment began.
  int64_t previous_crc_ = -1;  // The last checksum of the previous segment, or -1 in the first.
  uint32_t last_crc_ = 0;
  size_t segment_bytes_ = 0;  // What has been written of the current segment. At 0, the next write opens it.
  size_t segment_limit_;
  bool failing_ = false;  // The latest write failed.
  bool warned_of_cap_ = false;
  bool warned_of_deletion_ = false;
  int first_error_ = 0;
};

}  // namespace ncclprof::plugin
