// Turns the records that a decoder holds for one worker into columns, and releases those that are finished with.
//
// A worker is one rank of the job, and a member is its place in one communicator. Python looks at the columns of
// many members at once, and decides how many of each one's rows are finished. The rest stay in the decoder.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "format/stream_decoder.h"
#include "reader/clock_fit.h"
#include "reader/columns.h"
#include "reader/rows.h"

namespace ncclprof::reader {

class WorkerRecords {
 public:
  explicit WorkerRecords(std::shared_ptr<format::StreamDecoder> decoder) : decoder_(std::move(decoder)) {}

  // Says which of the process's contexts are this worker's members. Throws Malformed if a number is out of range.
  void set_members(const std::vector<uint32_t>& contexts);
  [[nodiscard]] size_t n_members() const { return members_.size(); }

  // Adds upper bounds on the rows that `append_to` would add.
  void count_rows(size_t& n_ops, size_t& n_channels) const;
  // Fits the clock again, and appends all that is held.
  void append_to(Columns& columns);
  // Forgets the first rows that `append_to` gave for a member. With `is_final`, no more records will come.
  void release(size_t member, size_t n_rows, bool is_final);

  [[nodiscard]] const std::optional<ClockFit>& clock() const { return clock_; }

 private:
  std::shared_ptr<format::StreamDecoder> decoder_;
  std::vector<format::DecodedContext*> members_;
  std::vector<ChannelRuns> runs_;  // For each member, `append_to` leaves these here for `release`.
  std::optional<ClockFit> clock_;
};

}  // namespace ncclprof::reader
