#include "plugin/transfers.h"

#include <algorithm>

#include "plugin/clock.h"
#include "plugin/detail_callbacks.h"

namespace ncclprof::plugin {
namespace {

using format::Detail;
using format::minus;
using format::plus;

// An abort leaves events open for ever, so beyond this many the oldest are forgotten. The limit is higher in a
// simulation or a replay, which may act as thousands of processes.
size_t max_open_events() { return clock::supplied_ns != nullptr ? 1U << 22U : 1U << 14U; }
// A transfer's requests to any further endpoints are not summed.
constexpr size_t kMaxEndpoints = 64;

}  // namespace

Transfers::Transfer* Transfers::find(int64_t id, Handle child) {
  const auto found = open_.find(id);
  if (found == open_.end()) {
    find_log_(child.context()).count(Outcome::kUnmatched, Unit::kOthers);
    return nullptr;
  }
  found->second.changed = true;
  return &found->second;
}

void Transfers::on_transfer(const DetailRecord& record, int64_t id, int64_t host_ns) {
  if (record.state == DetailRecord::kStart) {
    Transfer& transfer = open_[id];
    transfer.start = record;
    transfer.start_ns = host_ns;
    // If another process owns the operation, no log here can restore its full number.
    if (record.parent.kind() == Kind::kOp) {
      transfer.op =
          record.origin != 0 ? record.parent.number() : find_log_(record.handle.context()).op_number(record.parent);
    }
    if (open_.size() > max_open_events()) {
      write(open_.begin()->first, open_.begin()->second, 0);
      open_.erase(open_.begin());
    }
    return;
  }
  Transfer* transfer = find(id, record.handle);
  if (transfer == nullptr) {
    return;
  }
  if (record.state == DetailRecord::kStop) {
    write(id, *transfer, host_ns);
    CommLog& log = find_log_(record.handle.context());
    for (const auto& [endpoint, sums] : transfer->requests) {
      const auto [kind, device, number, opcode] = endpoint;
      log.detail(Detail::kNetRequests, {id, kind, device, number, opcode, sums.requests, sums.bytes, sums.busy_ns});
    }
    open_.erase(id);
  } else if (record.value != kNoValue) {
    // Up to ABI v3, NCCL reports a running total that includes earlier operations.
    transfer->first_mark = std::min(transfer->first_mark, record.value);
    transfer->bytes = static_cast<int64_t>(record.value - transfer->first_mark);
  }
}

void Transfers::on_step(const DetailRecord& record, int64_t transfer_id, int64_t host_ns) {
  Transfer* transfer = find(transfer_id, record.handle);
  if (transfer == nullptr) {
    return;
  }
  transfer->timed_steps = true;
  Step& step = transfer->steps[record.handle.aux() % transfer->steps.size()];
  // If the slot holds another step, that one never stopped, and the length of its last wait is unknown.
  const bool continues = step.state != 0 && step.number == record.handle.aux();
  if (continues) {
    int64_t& sum =
        transfer->wait_ns[static_cast<size_t>(std::find(kWaits.begin(), kWaits.end(), step.state) - kWaits.begin())];
    sum = plus(sum, minus(host_ns, step.since_ns));
  }
  const bool enters = !continues || step.state != record.state;
  // Count a step's bytes once: when a send hands them to the network, or when a receive has got them.
  if (enters && (record.state == abi::kSendWait || record.state == abi::kRecvFlushWait) && record.value != kNoValue) {
    transfer->bytes = plus(std::max<int64_t>(transfer->bytes, 0), static_cast<int64_t>(record.value));
  }
  const bool stops = record.state == DetailRecord::kStop;
  transfer->steps_done += stops && continues ? 1 : 0;
  step = {stops ? uint8_t{0} : record.state, record.handle.aux(), host_ns};
}

void Transfers::on_request(const DetailRecord& record, int64_t id, int64_t host_ns) {
  if (record.state == DetailRecord::kStart) {
    open_requests_[id] = {unwrap(record.parent.number(), id),
                          {record.subtype, record.origin, record.peer, record.steps},
                          static_cast<int64_t>(record.value),
                          host_ns};
    if (open_requests_.size() > max_open_events()) {
      open_requests_.erase(open_requests_.begin());
    }
    return;
  }
  const auto node = open_requests_.extract(id);
  Transfer* transfer = find(node.empty() ? format::kUnknown : node.mapped().transfer, record.handle);
  if (transfer != nullptr &&
      (transfer->requests.size() < kMaxEndpoints || transfer->requests.count(node.mapped().endpoint) != 0)) {
    RequestSums& sums = transfer->requests[node.mapped().endpoint];
    sums = {sums.requests + 1, plus(sums.bytes, node.mapped().bytes),
            plus(sums.busy_ns, minus(host_ns, node.mapped().start_ns))};
  }
}

void Transfers::write(int64_t id, Transfer& transfer, int64_t end_ns) {
  // An open transfer reports the state of its oldest unfinished step, which shows what it is waiting for.
  const Step* oldest = nullptr;
  for (const Step& step : transfer.steps) {
    if (end_ns == 0 && step.state != 0 &&
        (oldest == nullptr || static_cast<int8_t>(step.number - oldest->number) < 0)) {
      oldest = &step;
    }
  }
  const DetailRecord& start = transfer.start;
  const auto& wait = transfer.wait_ns;
  find_log_(start.handle.context())
      .detail(Detail::kTransfer, {id,
                                  transfer.op,
                                  start.channel,
                                  start.peer,
                                  start.subtype,
                                  start.steps,
                                  transfer.start_ns,
                                  end_ns,
                                  transfer.bytes,
                                  transfer.steps_done,
                                  oldest != nullptr ? oldest->state : 0,
                                  wait[0],
                                  wait[1],
                                  wait[2],
                                  wait[3],
                                  wait[4],
                                  wait[5],
                                  transfer.timed_steps ? 1 : 0,
                                  start.origin,
                                  start.origin != 0 ? start.parent.context() : 0});
  transfer.written = true;
  transfer.changed = false;
}

void Transfers::write_open(bool changed_too) {
  for (auto& [id, transfer] : open_) {
    if (!transfer.written || (changed_too && transfer.changed)) {
      write(id, transfer, 0);
    }
  }
}

}  // namespace ncclprof::plugin
