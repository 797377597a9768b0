#include "plugin/detail_callbacks.h"

#include "abi/layouts.h"
#include "plugin/callbacks.h"

namespace ncclprof::plugin {
namespace {

std::atomic<uint32_t> n_details;

// NCCL repeats a step's state on every retry of a busy network, thousands of times a millisecond. To skip those
// repeats, this table holds the latest state of each recent step, combined with the step's handle.
std::array<std::atomic<uint64_t>, 256> recent_states;

Handle new_handle(Kind kind, uint32_t context) { return {kind, context, atomic_increment(n_details)}; }

DetailRecord record_of(Handle handle, uint8_t state, uint64_t time) {
  DetailRecord record{};
  record.handle = handle;
  record.state = state;
  record.time = time;
  return record;
}

// Queues a record, and returns its handle. The handle is marked as dropped if there was no room.
Handle push(const DetailRecord& detail) {
  const auto [queue, record] = claim(&Producer::details);
  if (record == nullptr) {
    return drop(detail.handle, Unit::kOthers);
  }
  *record = detail;
  queue->commit(record);
  return detail.handle;
}

bool is_recorded(Handle handle, Kind kind) {
  return handle.kind() == kind && handle.disposition() == Disposition::kRecorded;
}

bool is_repeated_state(Handle step, int state) {
  const uint64_t entry =
      reinterpret_cast<uint64_t>(step.with(Kind::kNone).opaque()) ^ (static_cast<uint64_t>(state) << 58U);
  // NCCL keeps at most 8 steps of a transfer in flight, so each transfer gets 8 neighbouring entries.
  auto& slot = recent_states[((step.number() * 8) + (step.aux() % 8U)) % recent_states.size()];
  const bool same = slot.load(std::memory_order_relaxed) == entry;
  slot.store(entry, std::memory_order_relaxed);
  return same;
}

}  // namespace

Handle begin_transfer(Handle owner, const abi::Event& event) {
  const Engine* running = engine.load(std::memory_order_acquire);
  const Handle op(event.parent);
  if (running == nullptr || op.disposition() != Disposition::kRecorded) {
    return kIgnored;
  }
  // With PXN, NCCL's proxy thread also sends for ranks of other processes. The context and the parent then belong to
  // that process. Record them, but never look them up here.
  const bool foreign = event.pid != running->pid();
  const Handle context_source = op.kind() == Kind::kOp ? op : owner;
  DetailRecord record = record_of(new_handle(Kind::kTransfer, foreign ? 0 : context_source.context()),
                                  DetailRecord::kStart, clock::ticks());
  record.parent = op;
  record.origin = foreign ? event.pid : 0;
  record.peer = event.peer;
  record.steps = event.steps;
  record.channel = event.channel;
  record.subtype = event.is_send ? 1 : 0;
  return push(record);
}

// A step's first state follows at once, so its start needs no record. It is also harmless if NCCL starts it again.
Handle begin_step(const abi::Event& event) {
  const Handle transfer(event.parent);
  return is_recorded(transfer, Kind::kTransfer) ? transfer.with(Kind::kStep).with_aux(static_cast<uint8_t>(event.steps))
                                                : kIgnored;
}

Handle begin_net_request(const abi::Event& event) {
  const Handle step(event.parent);
  const bool known = event.net_id == abi::kNetInfiniBand || event.net_id == abi::kNetSocket;
  if (!is_recorded(step, Kind::kStep) || !known || event.net_data == nullptr ||
      *static_cast<const uint8_t*>(event.net_data) != abi::kNetDetails) {
    return kIgnored;
  }
  DetailRecord record = record_of(new_handle(Kind::kNetRequest, step.context()), DetailRecord::kStart, clock::ticks());
  record.parent = step;
  if (event.net_id == abi::kNetInfiniBand) {
    const auto& request = *static_cast<const abi::InfiniBandRequest*>(event.net_data);
    record.subtype = 1;  // The trace's number for InfiniBand.
    record.origin = request.device;
    record.peer = request.queue_pair;
    record.steps = request.opcode;
    record.value = request.bytes;
  } else {
    const auto& request = *static_cast<const abi::SocketRequest*>(event.net_data);
    record.subtype = 2;  // The trace's number for sockets.
    record.origin = -1;
    record.peer = request.fd;
    record.steps = request.opcode;
    record.value = request.bytes;
  }
  return push(record);
}

Handle begin_phase(const abi::Event& event) {
  const Handle channel(event.parent);
  if (!is_recorded(channel, Kind::kChannel)) {
    return kIgnored;
  }
  DetailRecord record = record_of(new_handle(Kind::kPhase, channel.context()), DetailRecord::kStart, event.timer);
  record.parent = channel;
  record.channel = event.channel;
  record.subtype = event.phase;
  record.name = names::of(event.variant);
  return push(record);
}

Handle begin_launch(Handle owner, const abi::Event& event) {
  Context* context = contexts::find(owner);
  if (context != nullptr) {
    safeguards::on_kernel_launch(*context);
  }
  // The safeguards ask for launches even if the user does not.
  if (labels::current().is_paused() || (context != nullptr && (context->mask & abi::kKernelLaunch) == 0)) {
    return kIgnored;
  }
  DetailRecord record = record_of(new_handle(Kind::kLaunch, owner.context()), DetailRecord::kStart, clock::ticks());
  record.value = reinterpret_cast<uint64_t>(event.stream);
  return push(record);
}

void mark_detail(Handle handle, int state, uint64_t value) {
  const bool is_step_state = (state >= abi::kSendGpuWait && state <= abi::kRecvGpuWait) || state == abi::kSendPeerWait;
  if (is_recorded(handle, Kind::kPhase) && state == abi::kKernelPhaseStop && value != kNoValue) {
    push(record_of(handle, DetailRecord::kStop, value));
  } else if ((is_recorded(handle, Kind::kStep) && is_step_state && !is_repeated_state(handle, state)) ||
             (is_recorded(handle, Kind::kTransfer) && state >= 0 && state <= abi::kLastOpProgressMark) ||
             (is_recorded(handle, Kind::kProxyCtrl) && state >= abi::kCtrlIdle && state <= abi::kCtrlAppendEnd &&
              !labels::current().is_paused())) {
    DetailRecord record = record_of(handle, static_cast<uint8_t>(state), clock::ticks());
    record.value = value;
    push(record);
  }
}

void end_detail(Handle handle) {
  if (handle.kind() == Kind::kKernel) {
    if (Context* context = contexts::find(handle); context != nullptr) {
      safeguards::on_kernel_enqueued(*context, handle.number());
    }
  } else if (handle.disposition() == Disposition::kRecorded && handle.kind() != Kind::kPhase &&
             handle.kind() != Kind::kProxyCtrl) {
    push(record_of(handle, DetailRecord::kStop, clock::ticks()));
  }
}

}  // namespace ncclprof::plugin
