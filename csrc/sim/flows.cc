#include "sim/flows.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ncclprof::sim {
namespace {

// This is well above the relative error of a sum of rates.
constexpr double kTolerance = 1e-9;
// Solving after every start and end takes quadratic time. So when the running flows' paths are longer than this in
// all, changes are collected and solved together. Until then a new flow waits, and freed capacity stays unused.
constexpr size_t kMaxUsesSolvedAtOnce = 20'000;
// A change is then put off by at most this share of the time of the flow that caused it.
constexpr double kMaxPostponement = 0.005;
// A link's list of users is cleaned when its ended flows outnumber its running ones by more than this.
constexpr size_t kMinEndedUsersToDrop = 16;
// Longer times are cut to this so that sums cannot overflow. The simulation refuses a job that runs so long.
constexpr double kLatestNs = 0x1p61;

int64_t time_after(int64_t now_ns, double duration_ns) {
  return static_cast<double>(now_ns) + duration_ns < kLatestNs ? now_ns + std::llround(duration_ns)
                                                               : std::max(now_ns, static_cast<int64_t>(kLatestNs));
}

int64_t time_alone_ns(const Flow& flow) { return time_after(0, flow.bytes / flow.max_rate); }

}  // namespace

bool is_overload(double demand, double capacity) { return demand > capacity * (1 + kTolerance); }

int32_t FlowSolver::create() {
  if (unused_ids_.empty()) {
    flows_.emplace_back();
    return static_cast<int32_t>(flows_.size()) - 1;
  }
  const int32_t id = unused_ids_.back();
  unused_ids_.pop_back();
  flows_[id].flow.path.clear();
  return id;
}

void FlowSolver::drop_ended_users(Link& link) {
  const auto has_ended = [&](const User& user) { return flows_[user.flow].serial != user.serial; };
  link.users.erase(std::remove_if(link.users.begin(), link.users.end(), has_ended), link.users.end());
}

void FlowSolver::list_link(int32_t link) {
  if (!std::exchange(links_[link].is_listed, true)) {
    listed_links_.push_back(link);
  }
}

void FlowSolver::request_solve(int64_t duration_ns) {
  const double wait_ns = n_uses_ > kMaxUsesSolvedAtOnce ? kMaxPostponement * static_cast<double>(duration_ns) : 0;
  solve_ns_ = std::min(solve_ns_, time_after(now_ns_, wait_ns));
}

void FlowSolver::start(int32_t id) {
  FlowState& state = flows_[id];
  Flow& flow = state.flow;
  flow.rate = 0;
  flow.start_ns = state.updated_ns = now_ns_;
  flow.bottleneck = kNone;
  state.bytes_left = flow.bytes;
  state.lowest_rate = flow.max_rate;
  n_uses_ += flow.path.size();
  for (int32_t index = 0; index < static_cast<int32_t>(flow.path.size()); ++index) {
    const LinkUse& use = flow.path[index];
    Link& link = links_[use.link];
    if (link.users.size() > (2 * size_t{link.n_running}) + kMinEndedUsersToDrop) {
      drop_ended_users(link);
    }
    link.users.push_back({id, index, state.serial});
    ++link.n_running;
    link.demand += use.weight * flow.max_rate;
    if (is_overloaded(link)) {
      flow.bottleneck = use.link;
      list_link(use.link);
    }
  }
  if (flow.bottleneck == kNone) {
    set_rate(id, flow.max_rate);
  } else {
    request_solve(time_alone_ns(flow));
  }
}

void FlowSolver::set_rate(int32_t id, double rate) {
  FlowState& state = flows_[id];
  if (rate == state.flow.rate) {
    return;
  }
  const double sent = state.flow.rate * static_cast<double>(now_ns_ - state.updated_ns);
  state.bytes_left = std::max(state.bytes_left - sent, 0.0);
  state.updated_ns = now_ns_;
  state.flow.rate = rate;
  ends_.emplace(time_after(now_ns_, state.bytes_left / rate), id, ++state.version);
}

void FlowSolver::finish(int32_t id) {
  Flow& flow = flows_[id].flow;
  bool frees_capacity = false;
  for (const LinkUse& use : flow.path) {
    Link& link = links_[use.link];
    if (is_overloaded(link)) {
      frees_capacity = true;
      list_link(use.link);
    }
    link.demand -= use.weight * flow.max_rate;
    if (--link.n_running == 0) {
      link.users.clear();
      link.demand = 0;  // It starts again from exactly 0, so that rounding errors do not add up.
    }
  }
  if (frees_capacity) {
    request_solve(now_ns_ - flow.start_ns);
  }
  n_uses_ -= flow.path.size();
  flow.delay_ns = flow.bottleneck == kNone ? 0 : std::max<int64_t>(now_ns_ - flow.start_ns - time_alone_ns(flow), 0);
  ++flows_[id].serial;
  unused_ids_.push_back(id);
}

int32_t FlowSolver::advance(int64_t until_ns) {
  while (true) {
    while (!ends_.empty() && std::get<2>(ends_.top()) != flows_[std::get<1>(ends_.top())].version) {
      ends_.pop();
    }
    const int64_t end_ns = ends_.empty() ? kNever : std::get<0>(ends_.top());
    // All that starts or ends at one time is solved together, so a solve comes after the others.
    if (solve_ns_ < end_ns && solve_ns_ < until_ns) {
      now_ns_ = solve_ns_;
      solve();
    } else if (end_ns <= until_ns && end_ns != kNever) {
      const int32_t id = std::get<1>(ends_.top());
      ends_.pop();
      now_ns_ = end_ns;
      finish(id);
      return id;
    } else {
      now_ns_ = until_ns == kNever ? now_ns_ : std::max(now_ns_, until_ns);
      return kNone;
    }
  }
}

// Follows the listed links to their flows, and those flows to their other overloaded links, until no more are found.
void FlowSolver::gather_affected_flows() {
  affected_flows_.clear();
  // NOLINTNEXTLINE(modernize-loop-convert): the list grows during the loop.
  for (size_t next = 0; next < listed_links_.size(); ++next) {
    Link& link = links_[listed_links_[next]];
    drop_ended_users(link);
    link.spare = link.capacity;
    link.rising_weight = 0;
    for (const User& user : link.users) {
      FlowState& state = flows_[user.flow];
      LinkUse& use = state.flow.path[user.use];
      link.rising_weight += use.weight;
      use.peak_load = std::max(use.peak_load, static_cast<float>(link.demand / link.capacity));
      if (std::exchange(state.is_rising, true)) {
        continue;
      }
      affected_flows_.push_back(user.flow);
      for (const LinkUse& other : state.flow.path) {
        if (is_overloaded(links_[other.link])) {
          list_link(other.link);
        }
      }
    }
  }
}

// Stops a flow's rate from rising further. `full_link` is the link that stopped it, if one did.
void FlowSolver::fix_rate(int32_t id, double rate, int32_t full_link) {
  FlowState& state = flows_[id];
  if (!std::exchange(state.is_rising, false)) {
    return;
  }
  for (const LinkUse& use : state.flow.path) {
    if (Link& link = links_[use.link]; link.is_listed) {
      link.spare -= use.weight * rate;
      link.rising_weight -= use.weight;
    }
  }
  if (full_link != kNone && rate < state.lowest_rate) {
    state.lowest_rate = rate;
    state.flow.bottleneck = full_link;
  }
  set_rate(id, rate);
}

void FlowSolver::solve() {
  gather_affected_flows();
  std::sort(affected_flows_.begin(), affected_flows_.end(), [&](int32_t a, int32_t b) {
    return std::tie(flows_[a].flow.max_rate, a) < std::tie(flows_[b].flow.max_rate, b);
  });
  // Each entry is a rate at which a link is full, or an earlier and lower estimate of it.
  using Level = std::pair<double, int32_t>;
  std::priority_queue<Level, std::vector<Level>, std::greater<>> levels;
  for (const int32_t index : listed_links_) {
    if (const Link& link = links_[index]; is_overloaded(link)) {
      levels.emplace(link.spare / link.rising_weight, index);
    }
  }
  // Take the flows from the lowest maximum rate up. Before a flow can reach its maximum, each link that fills at a
  // lower rate fixes the rates of all its flows.
  for (const int32_t id : affected_flows_) {
    const double max_rate = flows_[id].flow.max_rate;
    while (flows_[id].is_rising && !levels.empty() && levels.top().first < max_rate) {
      const auto [level, index] = levels.top();
      levels.pop();
      const Link& link = links_[index];
      if (link.rising_weight < kTolerance) {
        continue;
      }
      if (const double current = link.spare / link.rising_weight; current > level * (1 + kTolerance)) {
        levels.emplace(current, index);
        continue;
      }
      for (const User& user : link.users) {
        fix_rate(user.flow, level, index);
      }
    }
    fix_rate(id, max_rate, kNone);
  }
  for (const int32_t index : listed_links_) {
    links_[index].is_listed = false;
  }
  listed_links_.clear();
  solve_ns_ = kNever;
}

}  // namespace ncclprof::sim
