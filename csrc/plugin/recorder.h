// Drains the threads' lanes into the streams. One thread at a time may use it.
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
  Recorder(Pool& pool, const Settings& settings);

  // Returns its number.
  int add_process(ProcessIdentity process);
  Stream& stream(int process) { return *streams_.at(static_cast<size_t>(process)); }

  // Call it before a drain, so that all that preceded a `finalize` is in that drain.
  void notice_closes(Stream& stream);
  // Encodes every record so far, and writes the segments that fill. Returns the bytes drained.
  size_t drain();
  // Encodes what was held back in the hope of more: calls with no operation yet, open transfers.
  void release(Stream& stream, bool changed_transfers_too);
  // All that happened before this time was in the last drain.
  [[nodiscard]] int64_t drained_until_ns() const { return drained_until_ns_; }

 private:
  template <class Record>
  struct Backlog {
    LaneReader<Record> reader;
    size_t total = 0;
    size_t done = 0;
  };
  struct Source {
    Backlog<IssueRecord> issues;
    Backlog<ChannelRecord> channels;
    Backlog<DetailRecord> details;
  };
  struct Home {
    CommLog* log = nullptr;
    Stream* stream = nullptr;
  };

  void adopt_contexts();
  size_t snapshot();
  void reclaim_from_ended_threads();
  bool advance_issues();
  // Runs the issue lanes ahead until this operation has been taken.
  void wait_for(Handle op);
  void write_full_segments();
  CommLog* find_log(uint32_t context);
  CommLog& log_or_own(uint32_t context);
  void take(const IssueRecord& record, int thread);
  void take(const ChannelRecord& record);
  void take(const DetailRecord& record);

  Pool* pool_;
  const Settings* settings_;
  clock::Converter clock_;
  int64_t drained_until_ns_ = 0;
  std::array<Source, producers::all.size()> sources_;
  std::vector<size_t> busy_sources_;
  size_t n_slices_ = 0;
  size_t issue_slice_ = 0;

  std::vector<std::unique_ptr<Stream>> streams_;
  std::vector<Stream*> touched_;
  std::vector<Home> homes_;  // By context.
  Transfers transfers_;
  int64_t last_detail_ = 0;
};

}  // namespace ncclprof::plugin
