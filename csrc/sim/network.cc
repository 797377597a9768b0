#include "sim/network.h"

#include <algorithm>
#include <stdexcept>

#include "abi/vocabulary.h"

namespace ncclprof::sim {
namespace {

// A link that costs a transfer less than this share of its time was not what limited it.
constexpr double kMinLimitingDelayShare = 0.05;

// The solver has a link of its own for each direction.
int32_t direction(int32_t link, bool is_send) { return (2 * link) + (is_send ? 0 : 1); }
int32_t link_of(int32_t directed_link) { return directed_link / 2; }

int count_of(host::Channels channels) { return std::max(__builtin_popcountll(channels), 1); }

// Splits a flow's delay among the ranks that send it across the network. The rank with the most overloaded link loses
// all of that time, and the others lose less in proportion.
LinkDelay delay_of(const Flow& flow, host::Channels channels) {
  LinkDelay delay{channels, flow.delay_ns, {}};
  float worst_load = 1;
  for (const LinkUse& use : flow.path) {
    worst_load = std::max(worst_load, use.peak_load);
  }
  for (const LinkUse& use : flow.path) {
    if (use.sender != kNone && use.peak_load > 1) {
      const double share = (use.peak_load - 1) / (worst_load - 1);
      delay.senders.emplace_back(use.sender, static_cast<int64_t>(share * static_cast<double>(flow.delay_ns)));
    }
  }
  std::sort(delay.senders.begin(), delay.senders.end());
  return delay;
}

}  // namespace

Network::Network(Topology topology, std::vector<MemberSpec> members)
    : topology_(std::move(topology)), members_(std::move(members)), solver_(2 * topology_.capacities.size()) {
  const auto n_links = static_cast<int32_t>(topology_.capacities.size());
  for (const RankLinks& links : topology_.ranks) {
    if (std::min(links.nvlink, links.nic) < 0 || std::max({links.nvlink, links.nic, links.uplink}) >= n_links) {
      throw std::logic_error("a rank refers to a link that the machine does not have");
    }
  }
  for (int32_t link = 0; link < n_links; ++link) {
    set_capacity(link, topology_.capacities[link]);
  }
  times_.limited_by_link_ns.resize(n_links);
  times_.delayed_by_link_ns.resize(n_links);
}

void Network::set_capacity(int32_t link, double capacity) {
  solver_.set_capacity(direction(link, true), capacity);
  solver_.set_capacity(direction(link, false), capacity);
}

void Network::restart(const std::vector<SlowLink>& slow_links) {
  solver_.restart();
  for (const SlowLink& slow : slow_links_) {
    set_capacity(slow.link, topology_.capacities[slow.link]);
  }
  for (const SlowLink& slow : slow_links) {
    set_capacity(slow.link, topology_.capacities.at(slow.link) / slow.factor);
  }
  slow_links_ = slow_links;
}

int32_t Network::world_rank_of_peer(int32_t member, int32_t peer) const {
  // The members of a communicator are consecutive, in the order of their ranks.
  return members_.at(member - members_[member].rank + peer).world_rank;
}

void Network::add_flow(int32_t running, host::Channels channels) {
  const int32_t id = solver_.create();
  owners_.resize(std::max(owners_.size(), static_cast<size_t>(id) + 1));
  owners_[id] = {running, channels};
  new_flows_.push_back(id);
}

// Adds one rank's end of a hop between two nodes. The hop leaves the leaf switch only if the peer has another.
void Network::add_network_hop(Flow& flow, int32_t rank, int32_t peer, bool is_send) const {
  const RankLinks& links = topology_.ranks.at(rank);
  const int32_t sender = is_send ? rank : peer;
  flow.path.push_back({direction(links.nic, is_send), sender});
  if (links.uplink != topology_.ranks.at(peer).uplink) {
    flow.path.push_back({direction(links.uplink, is_send), sender});
  }
}

void Network::route_send(int32_t running, const Match& match, const std::vector<Party>& parties) {
  add_flow(running, match.channels);
  Flow& flow = solver_.flow(new_flows_.back());
  for (const Party& party : parties) {
    const int32_t rank = members_.at(party.member).world_rank;
    const bool is_send = party.task->func == abi::kSend;
    if (match.nic_bytes > 0) {
      add_network_hop(flow, rank, world_rank_of_peer(party.member, party.task->peer), is_send);
    } else if (match.nvlink_bytes > 0) {
      flow.path.push_back({direction(topology_.ranks.at(rank).nvlink, is_send)});
    }
  }
}

void Network::route_collective(int32_t running, const Match& match, const std::vector<Party>& parties) {
  for (const Party& party : parties) {
    const MemberSpec& member = members_.at(party.member);
    const host::Channels rail = member.net_channels & match.channels;
    if (rail == 0 || match.nic_bytes == 0) {
      continue;
    }
    const auto has_rail = [&](int32_t id) { return owners_[id].channels == rail; };
    if (std::none_of(new_flows_.begin(), new_flows_.end(), has_rail)) {
      add_flow(running, rail);
    }
    Flow& flow = solver_.flow(*std::find_if(new_flows_.begin(), new_flows_.end(), has_rail));
    add_network_hop(flow, member.world_rank, world_rank_of_peer(party.member, member.send_peer), true);
    add_network_hop(flow, member.world_rank, world_rank_of_peer(party.member, member.recv_peer), false);
  }
  if (new_flows_.empty()) {
    add_flow(running, match.channels);
  }
  if (match.nvlink_bytes == 0) {
    return;
  }
  for (const int32_t id : new_flows_) {
    std::vector<LinkUse>& path = solver_.flow(id).path;
    for (const Party& party : parties) {
      const int32_t nvlink = topology_.ranks.at(members_[party.member].world_rank).nvlink;
      path.push_back({direction(nvlink, true)});
      path.push_back({direction(nvlink, false)});
    }
  }
}

void Network::add(Transfer transfer, const Match& match, const std::vector<Party>& parties, int64_t start_ns) {
  if (unused_running_.empty()) {
    unused_running_.push_back(static_cast<int32_t>(running_.size()));
    running_.emplace_back();
  }
  const int32_t running = unused_running_.back();
  unused_running_.pop_back();
  new_flows_.clear();
  if (abi::is_p2p(parties.front().task->func)) {
    route_send(running, match, parties);
  } else {
    route_collective(running, match, parties);
  }

  // A flow's rate is that of one of its channels, so that links are shared fairly among channels.
  const auto nic_bytes = static_cast<double>(match.nic_bytes);
  const double nvlink_bytes = static_cast<double>(match.nvlink_bytes) / static_cast<double>(new_flows_.size());
  for (const int32_t id : new_flows_) {
    Flow& flow = solver_.flow(id);
    const double channel_bytes = std::max({nic_bytes, nvlink_bytes, 1.0}) / count_of(owners_[id].channels);
    for (LinkUse& use : flow.path) {
      use.weight = (use.sender == kNone ? nvlink_bytes : nic_bytes) / channel_bytes;
    }
    flow.max_rate = channel_bytes / static_cast<double>(match.data_ns);
    // Noise makes a flow longer or shorter, and leaves its rate as it is.
    flow.bytes = flow.max_rate * static_cast<double>(transfer.data_ns);
    starts_.emplace(start_ns, id);
  }
  running_[running] = {std::move(transfer), static_cast<int32_t>(new_flows_.size())};
}

// Starts flows at their times, until one ends. Returns kNone if none is left.
int32_t Network::next_ended_flow() {
  for (; !starts_.empty(); starts_.pop()) {
    if (const int32_t id = solver_.advance(starts_.top().first); id != kNone) {
      return id;
    }
    solver_.start(starts_.top().second);
  }
  return solver_.advance(kNever);
}

std::optional<Network::Transfer> Network::advance() {
  for (int32_t id = next_ended_flow(); id != kNone; id = next_ended_flow()) {
    const Flow& flow = solver_.flow(id);
    Running& running = running_[owners_[id].running];
    if (flow.delay_ns > 0) {
      running.transfer.delays.push_back(delay_of(flow, owners_[id].channels));
    }
    if (--running.n_flows == 0) {
      count(running.transfer, flow);
      unused_running_.push_back(owners_[id].running);
      return std::move(running.transfer);
    }
  }
  return std::nullopt;
}

void Network::count(const Transfer& transfer, const Flow& last_flow) {
  const double data_ns = transfer.n_ranks * static_cast<double>(transfer.data_ns);
  const double delay_ns = transfer.n_ranks * static_cast<double>(last_flow.delay_ns);
  times_.latency_ns += transfer.n_ranks * static_cast<double>(transfer.latency_ns);
  if (last_flow.delay_ns > 0) {
    times_.delayed_by_link_ns[link_of(last_flow.bottleneck)] += delay_ns;
  }
  if (delay_ns > kMinLimitingDelayShare * data_ns) {
    times_.limited_by_link_ns[link_of(last_flow.bottleneck)] += data_ns + delay_ns;
  } else {
    times_.limited_as_if_alone_ns.at(transfer.limit_alone) += data_ns + delay_ns;
  }
}

}  // namespace ncclprof::sim
