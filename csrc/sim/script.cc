#include "sim/script.h"

#include <algorithm>
#include <array>
#include <climits>
#include <tuple>

namespace ncclprof::sim {
namespace {

using host::Channels;
using host::Transfer;

// NCCL's usual step. Large transfers get larger steps instead of more, which keeps their events few.
constexpr int64_t kStepBytes = 512U << 10U;
constexpr int64_t kMaxSteps = 16;
// The share of a step's time that its data spends on a healthy link.
constexpr double kWireShare = 0.6;
// The time of a flush, and also the time that the GPU takes to consume what has arrived.
constexpr int64_t kHandOverNs = 500;

// The times at which one step reaches each Transfer::Mark.
using Marks = std::array<int64_t, 4>;

// The steps of a transfer divide its time equally, from when all ranks have arrived until its channel ends.
struct StepTimes {
  int64_t start_ns;           // When this rank arrived.
  int64_t transfer_start_ns;  // kNever if a rank never arrives.
  int64_t step_ns;            // kNever if the channel never ends.
  int64_t wire_ns;            // How long the data of one step is on the link.
  bool waits_for_peer;        // True for a send or a receive, whose data cannot leave before the peer arrives.

  [[nodiscard]] int64_t begin_ns(int step) const {
    return step == 0 ? transfer_start_ns : later(transfer_start_ns, step_ns == kNever ? kNever : step * step_ns);
  }

  // A collective's first step needs only this rank's data, and each later one needs what it has received.
  [[nodiscard]] Marks send(int step, int64_t posted_ns) const {
    const int64_t ready_ns = step == 0 ? start_ns : begin_ns(step);
    const int64_t sent_ns = waits_for_peer ? begin_ns(step) : ready_ns;
    return {posted_ns, ready_ns, sent_ns, later(sent_ns, wire_ns)};
  }

  [[nodiscard]] Marks receive(int step, int64_t posted_ns) const {
    const int64_t done_ns = begin_ns(step + 1);
    if (done_ns == kNever) {
      return {posted_ns, kNever, kNever, kNever};
    }
    const int64_t pause_ns = std::min(kHandOverNs, step_ns / 8);
    return {posted_ns, done_ns - (2 * pause_ns), done_ns - pause_ns, done_ns};
  }
};

}  // namespace

Channels counted_channels(const Program& program, int32_t task, bool self_has_channels) {
  const uint8_t flags = program.tasks[task].flags;
  const bool counts = self_has_channels || (flags & Task::kToSelf) == 0 || (flags & Task::kUncounted) != 0;
  return counts ? program.matches[program.tasks[task].match].channels : 0;
}

Channels shared_channels(const Program& program, int32_t task, bool self_has_channels) {
  const bool shares = task > 0 && (program.tasks[task].flags & Task::kSameWork) != 0;
  return shares ? counted_channels(program, task - 1, self_has_channels) : 0;
}

void Script::clear() {
  entries_.clear();
  transfers_.clear();
  cursor_ = 0;
}

void Script::add(int64_t time_ns, ScriptEntry::Kind kind, uint64_t subject, int step, Transfer::Mark mark) {
  if (time_ns != kNever) {
    entries_.push_back(
        {time_ns, subject, static_cast<uint32_t>(entries_.size()), kind, static_cast<uint8_t>(step), mark});
  }
}

void Script::sort() {
  std::sort(entries_.begin(), entries_.end(), [](const ScriptEntry& a, const ScriptEntry& b) {
    return std::tie(a.time_ns, a.order) < std::tie(b.time_ns, b.order);
  });
}

// Adds the starts and ends of the channels. A stage's works on one channel are a batch, and share their times.
void Script::add_works(const Stage& stage, bool self_has_channels) {
  const Timeline& timeline = *stage.timeline;
  std::array<int64_t, host::kMaxChannels> end_ns{};
  for (int32_t task = stage.first; task < stage.end; ++task) {
    host::for_each_channel(counted_channels(timeline.program, task, self_has_channels), [&](uint8_t channel) {
      end_ns[channel] = std::max(end_ns[channel], timeline.channel_end_ns(task, channel));
    });
  }
  for (int32_t task = stage.first; task < stage.end; ++task) {
    const Channels channels = counted_channels(timeline.program, task, self_has_channels) &
                              ~shared_channels(timeline.program, task, self_has_channels);
    add(timeline.tasks[task].start_ns, ScriptEntry::kStarted, channels);
    host::for_each_channel(
        channels, [&](uint8_t channel) { add(end_ns[channel], ScriptEntry::kCompleted, host::channel_bit(channel)); });
  }
}

void Script::add_transfers(const Stage& stage, const MemberSpec& spec, int pid) {
  const Program& program = stage.timeline->program;
  for (int32_t index = stage.first; index < stage.end; ++index) {
    const Task& task = program.tasks[index];
    const Match& match = program.matches[task.match];
    const bool is_p2p = abi::is_p2p(task.func);
    const Channels channels = match.net_bytes == 0 ? 0 : match.channels & (is_p2p ? ~Channels{0} : spec.net_channels);
    const int64_t n_steps =
        std::clamp<int64_t>((match.net_bytes + kStepBytes - 1) / kStepBytes, is_p2p ? 1 : 2, kMaxSteps);
    abi::Event event;
    event.parent = stage.handles[index];
    event.rank = spec.rank;
    event.pid = pid;
    event.steps = static_cast<int>(n_steps);
    event.chunk_bytes = static_cast<int>(std::min<int64_t>((match.net_bytes + n_steps - 1) / n_steps, INT_MAX));
    host::for_each_channel(channels, [&](uint8_t channel) {
      event.channel = channel;
      for (const bool is_send : {false, true}) {
        event.is_send = is_send;
        event.peer = is_send ? spec.send_peer : spec.recv_peer;
        if (is_p2p) {
          event.peer = task.peer;
        }
        if (!is_p2p || is_send == (task.func == abi::kSend)) {
          add_transfer(stage, index, spec.world_rank, event);
        }
      }
    });
  }
}

void Script::add_transfer(const Stage& stage, int32_t task, int32_t world_rank, abi::Event event) {
  const Timeline& timeline = *stage.timeline;
  const Timeline::TaskTimes& times = timeline.tasks[task];
  const Match& match = timeline.program.matches[timeline.program.tasks[task].match];
  const int64_t end_ns = timeline.channel_end_ns(task, event.channel);
  const int64_t usual_ns = match.transfer_ns == kNever ? 0 : match.transfer_ns;
  const int64_t drag_ns = timeline.extra_wire_ns(timeline.program.tasks[task].match, event.channel, world_rank);
  StepTimes step_times{times.start_ns, times.transfer_start_ns,
                       end_ns == kNever ? kNever : (end_ns - times.transfer_start_ns) / event.steps, 0,
                       abi::is_p2p(timeline.program.tasks[task].func)};
  step_times.wire_ns = later(static_cast<int64_t>(kWireShare * static_cast<double>(usual_ns) / event.steps),
                             drag_ns == kNever ? kNever : drag_ns / event.steps);
  step_times.wire_ns = std::min(step_times.wire_ns, step_times.step_ns);

  std::array<int64_t, kMaxSteps> done_ns{};
  for (int step = 0; step < event.steps; ++step) {
    int64_t now_ns = step < Transfer::kWindow ? stage.append_ns : done_ns[step - Transfer::kWindow];
    const Marks marks = event.is_send ? step_times.send(step, now_ns) : step_times.receive(step, now_ns);
    for (size_t mark = 0; mark < marks.size(); ++mark) {
      now_ns = std::max(now_ns, marks[mark]);
      add(now_ns, ScriptEntry::kMark, transfers_.size(), step, static_cast<Transfer::Mark>(mark));
    }
    done_ns[step] = now_ns;
  }
  transfers_.emplace_back(event);
}

}  // namespace ncclprof::sim
