#include "reader/worker_records.h"

#include <utility>

#include "format/fields.h"
#include "reader/release.h"

namespace ncclprof::reader {

using format::DecodedContext;
using format::find_number;
using format::Key;

void WorkerRecords::set_members(const std::vector<uint32_t>& contexts) {
  members_.clear();
  for (const uint32_t number : contexts) {
    members_.push_back(&decoder_->context(number));
  }
}

void WorkerRecords::count_rows(size_t& n_ops, size_t& n_channels) const {
  for (const DecodedContext* context : members_) {
    n_ops += context->decoder.records.ops.size() + context->decoder.records.calls.size();
    n_channels += context->decoder.records.channels.size();
  }
}

void WorkerRecords::append_to(Columns& columns) {
  std::vector<format::Anchor> anchors;
  for (const DecodedContext* context : members_) {
    const std::vector<format::Anchor>& own = context->decoder.records.anchors;
    anchors.insert(anchors.end(), own.begin(), own.end());
  }
  clock_ = fit_clock(std::move(anchors));
  const format::DecodedStream& stream = decoder_->stream();
  runs_.clear();
  for (DecodedContext* context : members_) {
    sort_and_cancel(context->decoder);
    append_member(*context, runs_.emplace_back(channel_runs(context->decoder.records)), clock_, columns);
    columns.members.last_write_ns.push_back(sane(stream.last_write_ns));
    columns.members.has_exited.push_back(find_number(stream.heartbeat, Key::kExited, 0) > 0 ? 1 : 0);
  }
}

void WorkerRecords::release(size_t member, size_t n_rows, bool is_final) {
  release_rows(members_.at(member)->decoder, std::exchange(runs_.at(member), {}), n_rows, is_final);
}

}  // namespace ncclprof::reader
