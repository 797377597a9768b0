#include "sim/timeline.h"

#include <algorithm>

namespace ncclprof::sim {

int64_t Timeline::extra_ns(int32_t task, host::Channels channels) const {
  const int32_t index = program.tasks[task].match;
  const Match& match = program.matches[index];
  int64_t drag_ns = 0;
  for (int32_t i = match.first_drag; i < match.first_drag + match.n_drags; ++i) {
    const Drag& drag = program.drags[i];
    drag_ns = std::max(drag_ns, (drag.channels & channels) != 0 ? drag.extra_ns : 0);
  }
  int64_t delay_ns = 0;
  // An eager send has ended before its data crosses any link.
  if (!link_delays.empty() && (program.tasks[task].flags & Task::kEager) == 0) {
    for (const LinkDelay& delay : link_delays[index]) {
      delay_ns = std::max(delay_ns, (delay.channels & channels) != 0 ? delay.extra_ns : 0);
    }
  }
  return later(drag_ns, delay_ns);
}

int64_t Timeline::extra_wire_ns(int32_t match, uint8_t channel, int32_t world_rank) const {
  const Match& row = program.matches[match];
  int64_t drag_ns = 0;
  for (int32_t i = row.first_drag; i < row.first_drag + row.n_drags; ++i) {
    const Drag& drag = program.drags[i];
    if (drag.sender == world_rank && (drag.channels & host::channel_bit(channel)) != 0) {
      drag_ns = std::max(drag_ns, drag.extra_ns);
    }
  }
  if (link_delays.empty()) {
    return drag_ns;
  }
  for (const LinkDelay& delay : link_delays[match]) {
    // A rank has an entry for each overloaded link, and the last of them is the largest.
    const auto end = std::upper_bound(delay.senders.begin(), delay.senders.end(), std::pair(world_rank, kNever));
    if ((delay.channels & host::channel_bit(channel)) != 0 && end != delay.senders.begin() &&
        std::prev(end)->first == world_rank) {
      return later(drag_ns, std::prev(end)->second);
    }
  }
  return drag_ns;
}

int64_t Timeline::channel_end_ns(int32_t task, uint8_t channel) const {
  const TaskTimes& times = tasks[task];
  if (times.end_ns == kNever) {
    return kNever;
  }
  const int64_t stagger_ns = noise.stagger_ns(task, channel, times.end_ns - times.transfer_start_ns);
  return later(times.end_ns - stagger_ns, extra_ns(task, host::channel_bit(channel)));
}

int32_t Timeline::stage_end(const Action& action, int32_t first) const {
  int32_t end = first + 1;
  while (end < action.first_task + action.n_tasks && (program.tasks[end].flags & Task::kSameStage) != 0) {
    ++end;
  }
  return end;
}

}  // namespace ncclprof::sim
