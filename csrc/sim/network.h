// The Network sends each transfer's data over the machine's links, where transfers slow one another down.
//
// The channels of a transfer that take the same path make one flow. A collective across nodes has a flow for each
// rail, which passes through every rank's NVLink, and through one NIC of each node. Each link has two directions,
// which do not share their capacity.
//
// The cost model has already said how long a transfer takes when it is alone, and a flow may go no faster than that.
// So the network only ever adds a delay, and adds none to a transfer that is alone on healthy links.
//
// A transfer here is the data of one Match (sim/program.h): a whole collective, or a send with its receive. A rail is a
// set of channels that cross between nodes through the same NIC of each node.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <queue>
#include <utility>
#include <vector>

#include "sim/flows.h"
#include "sim/program.h"

namespace ncclprof::sim {

// The links that one rank's data takes, as indexes into the list of capacities.
struct RankLinks {
  int32_t nvlink = 0;
  int32_t nic = 0;
  int32_t uplink = kNone;  // That of its NIC's leaf switch, or kNone if the machine's switches are not described.
};

struct Topology {
  std::vector<RankLinks> ranks;
  std::vector<double> capacities;  // In GB/s.
};

// The time that some channels of a transfer lost on shared or slow links.
struct LinkDelay {
  host::Channels channels = 0;
  int64_t extra_ns = 0;
  // The world ranks whose sends to another node met an overloaded link, sorted, and the time that each one lost.
  std::vector<std::pair<int32_t, int64_t>> senders;
};

// Divides the ranks' time in transfers by what limited it. Each time is summed over the ranks.
struct TransferTimes {
  // These two are indexed by link. The first is the whole time of the transfers that a shared or slow link limited,
  // and the second only the time that they lost.
  std::vector<double> limited_by_link_ns;
  std::vector<double> delayed_by_link_ns;
  std::array<double, Match::kLimits> limited_as_if_alone_ns{};  // Indexed by Match::limit.
  double latency_ns = 0;
};

class Network {
 public:
  // One rank's part in a transfer.
  struct Party {
    int32_t member;
    const Task* task;
  };
  struct Transfer {
    int32_t match = kNone;
    double n_ranks = 0;  // How many ranks it keeps busy. A rank with n transfers at once gives each 1/n.
    int64_t data_ns = 0;
    int64_t latency_ns = 0;
    uint8_t limit_alone = 0;  // Its Match::limit.
    std::vector<LinkDelay> delays{};
  };

  Network(Topology topology, std::vector<MemberSpec> members);

  // Starts a new program at time 0, with these links slowed.
  void restart(const std::vector<SlowLink>& slow_links);
  // Adds a transfer that starts at `start_ns`, or now if that has passed.
  void add(Transfer transfer, const Match& match, const std::vector<Party>& parties, int64_t start_ns);
  // Moves time on until all flows of some transfer have ended, and returns it. Returns nothing if none is left.
  std::optional<Transfer> advance();
  // Counts the time of a transfer that nothing can delay, in place of adding it.
  void count_alone(const Transfer& transfer) { count(transfer, Flow{}); }

  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] const TransferTimes& times() const { return times_; }

 private:
  struct Running {
    Transfer transfer;
    int32_t n_flows = 0;
  };
  // The transfer that a flow belongs to, as an index into `running_`, and the channels that the flow carries.
  struct Owner {
    int32_t running = kNone;
    host::Channels channels = 0;
  };

  void set_capacity(int32_t link, double capacity);
  void add_flow(int32_t running, host::Channels channels);
  void add_network_hop(Flow& flow, int32_t rank, int32_t peer, bool is_send) const;
  void route_send(int32_t running, const Match& match, const std::vector<Party>& parties);
  void route_collective(int32_t running, const Match& match, const std::vector<Party>& parties);
  [[nodiscard]] int32_t world_rank_of_peer(int32_t member, int32_t peer) const;
  int32_t next_ended_flow();
  // Adds an ended transfer to `times_`. Its delay is that of the flow that ended last.
  void count(const Transfer& transfer, const Flow& last_flow);

  Topology topology_;
  std::vector<MemberSpec> members_;
  FlowSolver solver_;
  std::vector<SlowLink> slow_links_;
  std::vector<Running> running_;
  std::vector<int32_t> unused_running_;
  std::vector<Owner> owners_;                 // Indexed by flow.
  std::vector<int32_t> new_flows_;            // The flows of the transfer that is being added.
  using Start = std::pair<int64_t, int32_t>;  // A time and a flow.
  std::priority_queue<Start, std::vector<Start>, std::greater<>> starts_;
  TransferTimes times_;
};

}  // namespace ncclprof::sim
