// A FlowSolver moves flows of data over links in virtual time, and shares each link fairly among them.
//
// The rates are max-min fair: no flow can go faster without slowing one that is no faster than itself. They are
// found by progressive filling. All rates rise together, and a flow stops rising when it reaches its own maximum or
// when one of its links is full.
//
// A link matters only while it is overloaded, which means that its flows would exceed its capacity at their maximum
// rates. So a change is solved only for the flows that overloaded links join to it, and a flow that meets no such
// link costs almost nothing.
#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <tuple>
#include <vector>

#include "sim/program.h"

namespace ncclprof::sim {

// Returns whether more is asked of a link than it can carry. An excess that rounding could explain does not count.
bool is_overload(double demand, double capacity);

// One link on a flow's path.
struct LinkUse {
  int32_t link = 0;
  int32_t sender = kNone;  // The world rank that sends the data. The solver does not read it.
  double weight = 1;       // The flow takes its rate times this much of the link's capacity.
  // The solver sets this to the most that was asked of the link, over its capacity, while it was overloaded.
  float peak_load = 0;
};

struct Flow {
  std::vector<LinkUse> path;
  double bytes = 0;
  double max_rate = 0;  // In bytes for each nanosecond, which is GB/s.

  // The solver sets the rest.
  double rate = 0;
  int64_t start_ns = 0;
  int64_t delay_ns = 0;        // How much later it ended than it would have at its maximum rate.
  int32_t bottleneck = kNone;  // The link that slowed it most, if any did.
};

class FlowSolver {
 public:
  explicit FlowSolver(size_t n_links) : links_(n_links) {}

  // Sets a link's capacity in GB/s. No flow may be using it.
  void set_capacity(int32_t link, double capacity) { links_.at(link).capacity = capacity; }
  // Sets the clock back to 0. No flow may be running.
  void restart() { now_ns_ = 0; }
  [[nodiscard]] int64_t now_ns() const { return now_ns_; }

  // Returns a new flow with an empty path. The caller fills it in, and then calls `start`.
  int32_t create();
  Flow& flow(int32_t id) { return flows_[id].flow; }
  void start(int32_t id);
  // Moves time on until a flow ends, and returns that flow, which stays readable until the next `create`.
  // Returns kNone if none ends by `until_ns`.
  int32_t advance(int64_t until_ns);

 private:
  // One flow's use of a link.
  struct User {
    int32_t flow;
    int32_t use;      // An index into the flow's path.
    uint32_t serial;  // The flow's serial when it started. If that has changed, the flow has ended.
  };
  struct Link {
    // Flows that have ended stay in this list for a while, since finding them at once would miss the cache.
    std::vector<User> users;
    double capacity = 0;
    double demand = 0;  // What its flows would take at their maximum rates.
    uint32_t n_running = 0;
    bool is_listed = false;  // It is in `listed_links_`.
    // These two are used while solving: the capacity that is left, and the weight of the flows that still rise.
    double spare = 0;
    double rising_weight = 0;
  };
  struct FlowState {
    Flow flow;
    double bytes_left = 0;
    int64_t updated_ns = 0;  // When `bytes_left` was right.
    double lowest_rate = 0;
    uint32_t version = 0;  // This changes with the rate, and makes the earlier entries of `ends_` stale.
    uint32_t serial = 0;   // This counts the flows that have had this id and ended.
    bool is_rising = false;
  };
  using End = std::tuple<int64_t, int32_t, uint32_t>;  // A time, a flow and its version.

  static bool is_overloaded(const Link& link) { return is_overload(link.demand, link.capacity); }
  void drop_ended_users(Link& link);
  void list_link(int32_t link);
  // Schedules a solve, now or slightly later. `duration_ns` is the length of the flow that started or ended.
  void request_solve(int64_t duration_ns);
  void set_rate(int32_t id, double rate);
  void finish(int32_t id);
  // Gives new rates to the flows that the listed links affect, by progressive filling.
  void solve();
  void gather_affected_flows();
  void fix_rate(int32_t id, double rate, int32_t full_link);

  std::vector<Link> links_;
  std::vector<FlowState> flows_;
  std::vector<int32_t> unused_ids_;
  std::priority_queue<End, std::vector<End>, std::greater<>> ends_;
  int64_t now_ns_ = 0;
  size_t n_uses_ = 0;  // The total length of the running flows' paths.
  // The links whose flows need new rates, and when those are due.
  std::vector<int32_t> listed_links_;
  int64_t solve_ns_ = kNever;
  std::vector<int32_t> affected_flows_;
};

}  // namespace ncclprof::sim
