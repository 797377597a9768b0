#include "sim/simulator.h"

#include <unistd.h>

#include <algorithm>

namespace ncclprof::sim {
namespace {

// Events are played once this many tasks and actions are waiting. Each of those takes about 100 bytes.
constexpr size_t kBatchPerRank = 256;
constexpr size_t kMaxBatch = 2'000'000;

using Interval = std::pair<int64_t, int64_t>;

// Returns how much time at least one of the intervals covers. It sorts them.
int64_t covered_ns(std::vector<Interval>& intervals) {
  std::sort(intervals.begin(), intervals.end());
  int64_t total_ns = 0;
  int64_t reached_ns = 0;
  for (const auto& [start_ns, end_ns] : intervals) {
    total_ns += std::max<int64_t>(end_ns - std::max(start_ns, reached_ns), 0);
    reached_ns = std::max(reached_ns, end_ns);
  }
  return total_ns;
}

// Returns the time in which a GPU ran an NCCL kernel and no compute, summed over the ranks.
double exposed_ns(const Timeline& timeline) {
  double total_ns = 0;
  std::vector<Interval> compute;
  std::vector<Interval> any_work;
  for (const int32_t first : timeline.first_action) {
    compute.clear();
    any_work.clear();
    for (int32_t index = first; index != kNone; index = timeline.actions[index].next) {
      if (const Timeline::ActionTimes& times = timeline.actions[index]; times.end_ns != kNever) {
        compute.emplace_back(times.ready_ns, times.start_ns);
        any_work.emplace_back(times.ready_ns, times.end_ns);
      }
    }
    total_ns += static_cast<double>(covered_ns(any_work) - covered_ns(compute));
  }
  return total_ns;
}

}  // namespace

Simulator::Simulator(const host::Plugin& plugin, const Pace& pace, std::vector<RankClocks> clocks,
                     const std::vector<MemberSpec>& specs, Topology topology, std::optional<Release> release)
    : shared_{&plugin, pace, getpid(), release},
      scheduler_(clocks.size(), pace, Network(std::move(topology), specs)),
      ranks_(clocks.size()),
      member_is_due_(specs.size()),
      queues_(plugin.stand_in() != nullptr ? clocks.size() : 1) {
  if (std::none_of(specs.begin(), specs.end(), [](const MemberSpec& spec) { return spec.is_profiled; })) {
    return;
  }
  for (const MemberSpec& spec : specs) {
    const RankClocks& of_rank = clocks.at(spec.world_rank);
    members_.emplace_back(spec, of_rank.host, of_rank.gpu, shared_);
  }
}

bool Simulator::count(const Timeline& timeline) {
  bool any = false;
  for (size_t index = 0; index < timeline.actions.size(); ++index) {
    const Action& action = timeline.program.actions[index];
    const Timeline::ActionTimes& times = timeline.actions[index];
    if (times.call_ns == kNever) {
      continue;
    }
    any = true;
    int64_t& last_ns = ranks_[action.rank].last_ns;
    last_ns = std::max({last_ns, times.call_ns + shared_.pace.call_ns, times.end_ns == kNever ? 0 : times.end_ns});
    totals_.last_work_ns = std::max(totals_.last_work_ns, times.end_ns == kNever ? 0 : times.end_ns);
    if (action.member != kNone && (action.flags & Action::kCapture) == 0) {
      totals_.n_ops += static_cast<uint64_t>(action.n_tasks);
      totals_.first_call_ns = std::min(totals_.first_call_ns, times.call_ns);
      totals_.last_end_ns = std::max(totals_.last_end_ns, times.end_ns == kNever ? 0 : times.end_ns);
    }
  }
  totals_.exposed_ns += exposed_ns(timeline);
  return any;
}

bool Simulator::run(Program program) {
  if (members_.empty()) {
    return count(*scheduler_.schedule(std::move(program)));
  }
  const size_t n_tasks = program.tasks.size();
  const auto playback =
      std::make_shared<Playback>(Playback{scheduler_.schedule(std::move(program)), std::vector<void*>(n_tasks)});
  const bool any = count(*playback->timeline);
  for (uint32_t rank = 0; rank < ranks_.size(); ++rank) {
    ranks_[rank].cursors.push({playback, playback->timeline->first_action[rank]});
    if (!ranks_[rank].is_due) {
      queue_next_call(rank);
    }
  }
  n_unplayed_ += n_tasks + playback->timeline->actions.size();
  // Play up to the slowest rank, but at least up to where the leading rank was two programs ago. Ranks that never
  // wait for each other drift apart, and a strict order of time would then keep every step in memory.
  const auto [earliest_ns, latest_ns] = scheduler_.next_calls_ns();
  const int64_t horizon_ns = std::max(earliest_ns, std::exchange(lead_ns_[0], std::exchange(lead_ns_[1], latest_ns)));
  if (queues_.size() == 1 || n_unplayed_ >= std::min(kBatchPerRank * ranks_.size(), kMaxBatch)) {
    play_before(horizon_ns);
  }
  return any;
}

bool Simulator::any_is_stuck() const {
  bool any = false;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    any = any || is_stuck(rank);
  }
  return any;
}

void Simulator::queue_next_call(uint32_t rank) {
  host::Fifo<Cursor>& cursors = ranks_[rank].cursors;
  for (; !cursors.empty(); cursors.pop()) {
    auto& [playback, action] = cursors.front();
    const Timeline& timeline = *playback->timeline;
    for (; action != kNone && timeline.actions[action].call_ns != kNever; action = timeline.actions[action].next) {
      if (const int32_t member = timeline.program.actions[action].member;
          member != kNone && members_.at(member).spec().is_profiled) {
        queue_of(rank).emplace(timeline.actions[action].call_ns, rank);
        ranks_[rank].is_due = true;
        return;
      }
    }
    playback.reset();
  }
  ranks_[rank].is_due = false;
}

void Simulator::queue_next_poll(uint32_t member) {
  const int64_t due_ns = members_[member].next_poll_ns();
  member_is_due_[member] = due_ns != kNever;
  if (due_ns != kNever) {
    queue_of(members_[member].spec().world_rank).emplace(due_ns, static_cast<uint32_t>(ranks_.size()) + member);
  }
}

void Simulator::play_before(int64_t horizon_ns) {
  for (EventQueue& queue : queues_) {
    while (!queue.empty() && queue.top().first < horizon_ns) {
      play_next(queue);
    }
  }
  n_unplayed_ = 0;
}

void Simulator::play_next(EventQueue& queue) {
  const auto [now_ns, who] = queue.top();
  queue.pop();
  if (who >= ranks_.size()) {
    const uint32_t member = who - static_cast<uint32_t>(ranks_.size());
    members_[member].poll(now_ns);
    int64_t& last_ns = ranks_[members_[member].spec().world_rank].last_ns;
    last_ns = std::max(last_ns, now_ns);
    queue_next_poll(member);
    return;
  }
  auto& [playback, action] = ranks_[who].cursors.front();
  const auto member = static_cast<uint32_t>(playback->timeline->program.actions[action].member);
  members_[member].call(playback, action);
  if (!member_is_due_[member]) {
    queue_next_poll(member);
  }
  action = playback->timeline->actions[action].next;
  queue_next_call(who);
}

void Simulator::finish() {
  play_before(kNever);
  for (Member& member : members_) {
    if (member.spec().is_profiled) {
      const auto rank = static_cast<size_t>(member.spec().world_rank);
      member.finish(last_ns(rank), !is_stuck(rank));
      totals_.n_channels += member.counts().stopped;
      totals_.n_overruns += member.counts().overruns;
    }
  }
}

}  // namespace ncclprof::sim
