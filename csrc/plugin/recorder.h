// The Recorder drains the threads' queues, and passes each record to the log of its communicator.
//
// Only one thread at a time may use it. A drain first counts the records in every queue, and then takes them in
// slices, the same share from each queue. Within a slice it takes calls and operations first, then channels, then
// details, so that a parent is normally seen before its children.
//
// "Issues" are the records of API calls and of enqueued operations, and "details" are those of optional events, such as
// network transfers. See plugin/records.h.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "plugin/buffer.h"
#include "plugin/clock.h"
#include "plugin/stream.h"
#include "plugin/transfers.h"

namespace ncclprof::plugin {

class Recorder {
 public:
  Recorder(ChunkPool& pool, const Settings& settings);

  // Adds a stream for a process, and returns the number of that process.
  int add_process(ProcessIdentity process);
  Stream& stream(int process) { return *streams_.at(static_cast<size_t>(process)); }

  // Notes which communicators were finalized. Call it before a drain, so that the drain includes all their records.
  void notice_closes(Stream& stream);
  // Encodes every record so far, and writes each segment of the trace that fills. Returns the bytes drained.
  size_t drain();
  // Encodes what was held back while waiting for more records: calls with no operation yet, and open transfers. A
  // transfer that was encoded before is repeated only with `changed_transfers_too`. This also collects the counts of
  // dropped records.
  void release(Stream& stream, bool changed_transfers_too);
  // Returns a time such that the last drain included everything that happened before it.
  [[nodiscard]] int64_t drained_until_ns() const { return drained_until_ns_; }

 private:
  // One queue's reader, with how many records the current drain takes from it and how many it has taken.
  template <class Record>
  struct Backlog {
    QueueReader<Record> reader;
    size_t total = 0;
    size_t done = 0;
  };
  // The reading side of one thread's queues. `sources_[i]` reads `producers::all[i]`.
  struct Source {
    Backlog<IssueRecord> issues;
    Backlog<ChannelRecord> channels;
    Backlog<DetailRecord> details;
  };
  struct Destination {
    CommLog* log = nullptr;
    Stream* stream = nullptr;
  };

  // Creates a log for each context that is new since the last call.
  void adopt_contexts();
  size_t snapshot();
  // Returns to the pool the last chunks of the threads that have exited.
  void reclaim_from_ended_threads();
  // Processes the next slice of calls and operations. Returns false if none is left.
  bool advance_issues();
  // Processes further slices of calls and operations until this operation has been seen.
  void catch_up_to(Handle op);
  void write_full_segments();
  // Returns a context's log, and notes that its stream is being modified. It is null if the context is unknown, or was
  // closed and its log retired.
  CommLog* find_log(uint32_t context);
  CommLog& log_or_process_log(uint32_t context);
  void process_record(const IssueRecord& record, int thread);
  void process_record(const ChannelRecord& record);
  void process_record(const DetailRecord& record);

  ChunkPool* pool_;
  const Settings* settings_;
  clock::Converter clock_;
  int64_t drained_until_ns_ = 0;
  std::array<Source, producers::all.size()> sources_;
  std::vector<size_t> busy_sources_;
  size_t n_slices_ = 0;
  size_t issue_slice_ = 0;  // The slices of issues that are done. `catch_up_to` can take them early.

  std::vector<std::unique_ptr<Stream>> streams_;
  std::vector<Stream*> modified_streams_;
  std::vector<Destination> destinations_;  // Indexed by the context's number.
  Transfers transfers_;
  int64_t last_detail_ = 0;  // The full number of the latest detail that started, for `unwrap`.
};

}  // namespace ncclprof::plugin
