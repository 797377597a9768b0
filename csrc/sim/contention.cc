#include "sim/contention.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "abi/vocabulary.h"

namespace ncclprof::sim {
namespace {

// Returns whether two ranks have the same NIC, or any rank has a switch's uplink, which counts as shared.
bool ranks_share_links(const Topology& topology) {
  std::vector<bool> is_taken(topology.capacities.size());
  for (const RankLinks& links : topology.ranks) {
    if (links.uplink != kNone || is_taken[links.nic]) {
      return true;
    }
    is_taken[links.nic] = true;
  }
  return false;
}

bool waits_for(const Program& program, const Action& action, int32_t earlier) {
  const bool follows_on_stream = action.after_stream != kNone && action.stream == program.actions[earlier].stream;
  return follows_on_stream || action.after_comm == earlier || action.after_event == earlier;
}

// Returns whether one stage of a kernel asks too much of the rank's links. An eager send always counts, because its
// data still flows after the rank has gone on.
bool kernel_may_overload(const Program& program, const Action& action, const Topology& topology) {
  const RankLinks& links = topology.ranks[action.rank];
  // What the current stage asks of each link, for sending and for receiving.
  std::array<double, 2> nvlink{};
  std::array<double, 2> nic{};
  for (int32_t index = action.first_task; index < action.first_task + action.n_tasks; ++index) {
    const Task& task = program.tasks[index];
    const Match& match = program.matches[task.match];
    if ((task.flags & Task::kSameStage) == 0) {
      nvlink = nic = {};
    }
    if (match.data_ns == 0) {
      continue;
    }
    const size_t side = task.func == abi::kRecv ? 1 : 0;
    nvlink[side] += static_cast<double>(match.nvlink_bytes) / static_cast<double>(match.data_ns);
    nic[side] += static_cast<double>(match.nic_bytes) / static_cast<double>(match.data_ns);
    if ((task.flags & Task::kEager) != 0 || is_overload(nvlink[side], topology.capacities[links.nvlink]) ||
        is_overload(nic[side], topology.capacities[links.nic])) {
      return true;
    }
  }
  return false;
}

}  // namespace

bool may_overload_a_link(const Program& program, const Topology& topology) {
  if (!program.slow_links.empty() || ranks_share_links(topology)) {
    return true;
  }
  std::vector<int32_t> last_kernel(topology.ranks.size(), kNone);
  for (int32_t index = 0; index < static_cast<int32_t>(program.actions.size()); ++index) {
    const Action& action = program.actions[index];
    if (action.member == kNone || (action.flags & Action::kCapture) != 0) {
      continue;
    }
    const int32_t earlier = std::exchange(last_kernel.at(action.rank), index);
    if ((earlier != kNone && !waits_for(program, action, earlier)) || kernel_may_overload(program, action, topology)) {
      return true;
    }
  }
  return false;
}

}  // namespace ncclprof::sim
