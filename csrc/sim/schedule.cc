#include "sim/schedule.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "abi/vocabulary.h"
#include "sim/contention.h"

namespace ncclprof::sim {
namespace {

bool is_index(int64_t index, size_t size) { return index >= 0 && static_cast<size_t>(index) < size; }

bool is_range(int32_t first, int32_t count, size_t size) {
  return first >= 0 && count >= 0 && is_index(int64_t{first} + count, size + 1);
}

// Checks the indexes that the scheduler uses unchecked, so that a mistake in Python does not cause a read out of bounds
// here.
void check(const Program& program, size_t n_ranks) {
  bool ok = true;
  for (size_t i = 0; i < program.actions.size(); ++i) {
    const Action& action = program.actions[i];
    ok = ok && is_index(action.rank, n_ranks) && is_range(action.first_task, action.n_tasks, program.tasks.size());
    const int32_t sync = action.sync == Action::kAll ? kNone : action.sync;
    for (const int32_t earlier : {sync, action.after_stream, action.after_comm, action.after_event}) {
      ok = ok && (earlier == kNone || (is_index(earlier, i) && program.actions[earlier].rank == action.rank));
    }
  }
  for (const Task& task : program.tasks) {
    ok = ok && is_index(task.match, program.matches.size()) && task.func < abi::kFuncs.size() &&
         task.dtype < abi::kDtypes.size();
  }
  for (const Match& match : program.matches) {
    ok = ok && is_range(match.first_drag, match.n_drags, program.drags.size()) && match.algo < abi::kAlgos.size() &&
         match.proto < abi::kProtos.size() && match.limit < Match::kLimits;
  }
  if (!ok) {
    throw std::logic_error("the program refers to something that it does not hold");
  }
}

}  // namespace

// The scheduling of one program. It keeps a stack of the kernels that can advance, and lets the network's time
// pass whenever that is empty.
class Scheduler::Pass {
 public:
  Pass(Scheduler& scheduler, Timeline& timeline)
      : pace_(&scheduler.pace_),
        network_(&scheduler.network_),
        timeline_(&timeline),
        program_(&timeline.program),
        has_contention_(may_overload_a_link(*program_, network_->topology())),
        kernels_(program_->actions.size()),
        participants_(program_->tasks.size()),
        rendezvous_(program_->matches.size()) {
    for (size_t rank = 0; rank < scheduler.host_ns_.size(); ++rank) {
      const int64_t host_ns = scheduler.host_ns_[rank];
      const int64_t awaited_ns = scheduler.device_ns_.front()[rank];
      const int32_t first = timeline.first_action[rank];
      const int64_t device_ns = scheduler.device_ns_.back()[rank];
      hosts_.push_back(
          {first == kNone ? host_ns : after_waiting(host_ns, awaited_ns, first), device_ns, device_ns, first});
    }
  }

  void run() {
    for (Host& host : hosts_) {
      issue(host);
    }
    network_->restart(program_->slow_links);
    do {
      while (!runnable_.empty()) {
        const int32_t action = runnable_.back();
        runnable_.pop_back();
        move(action);
      }
    } while (advance_network());
  }

  [[nodiscard]] int64_t host_ns(size_t rank) const { return hosts_[rank].next == kNone ? hosts_[rank].now_ns : kNever; }
  [[nodiscard]] int64_t device_ns(size_t rank) const {
    return hosts_[rank].n_open == 0 ? hosts_[rank].device_done_ns : kNever;
  }

 private:
  struct Host {
    int64_t now_ns;
    int64_t device_free_ns;  // When the GPU ended the earlier programs.
    int64_t device_done_ns;  // The latest end of any of its kernels so far.
    // The next action to issue, and the number of issued kernels that have not ended.
    int32_t next;
    int32_t n_open = 0;
  };
  struct Kernel {
    int64_t now_ns = kNever;  // The end of its last stage, or its start.
    int32_t next_task = 0;
    int32_t n_running = 0;
    int32_t stage_size = 0;
    // These form a linked list of the kernels that wait for this one.
    int32_t first_waiter = kNone;
    int32_t next_waiter = kNone;
  };
  // A task's kernel, and the next task in the linked list of those that have arrived for the same match.
  struct Participant {
    int32_t action = kNone;
    int32_t next = kNone;
  };
  // The tasks of one match that have arrived so far.
  struct Rendezvous {
    int64_t last_arrival_ns = 0;
    int32_t n_arrived = 0;
    int32_t first_participant = kNone;
  };

  // Returns when a host goes on, if it must wait until `awaited_ns`. A host that had to wait needs time to wake.
  [[nodiscard]] int64_t after_waiting(int64_t now_ns, int64_t awaited_ns, int32_t action) const {
    return awaited_ns <= now_ns ? now_ns : later(awaited_ns, timeline_->noise.wake_ns(action));
  }

  // Returns the time that a host must wait for before an action, or kNever if that time is not known yet.
  [[nodiscard]] int64_t awaited_by(const Host& host, const Action& action) const {
    if (action.sync == Action::kAll) {
      return host.n_open == 0 ? host.device_done_ns : kNever;
    }
    return action.sync == kNone ? 0 : timeline_->actions[action.sync].end_ns;
  }

  // Issues a host's actions until it must wait for its GPU, or has none left.
  void issue(Host& host) {
    while (host.next != kNone) {
      const Action& action = program_->actions[host.next];
      Timeline::ActionTimes& times = timeline_->actions[host.next];
      times.call_ns = later(after_waiting(host.now_ns, awaited_by(host, action), host.next), action.host_ns);
      if (times.call_ns == kNever) {
        return;
      }
      const bool calls_nccl = action.member != kNone && (action.flags & Action::kReplay) == 0;
      host.now_ns = times.call_ns + (calls_nccl ? pace_->call_ns : 0);
      if ((action.flags & Action::kCapture) == 0) {
        ++host.n_open;
        runnable_.push_back(host.next);
      }
      host.next = times.next;
    }
  }

  // Starts a kernel. Returns false if it must wait for another kernel, or never starts.
  bool start(int32_t index) {
    const Action& action = program_->actions[index];
    int64_t free_ns = hosts_[action.rank].device_free_ns;
    for (const int32_t earlier : {action.after_stream, action.after_comm, action.after_event}) {
      if (earlier != kNone && timeline_->actions[earlier].end_ns == kNever) {
        kernels_[index].next_waiter = std::exchange(kernels_[earlier].first_waiter, index);
        return false;
      }
      free_ns = std::max(free_ns, earlier != kNone ? timeline_->actions[earlier].end_ns : 0);
    }
    Timeline::ActionTimes& times = timeline_->actions[index];
    const bool is_nccl = action.member != kNone;
    // An action that only waits, or only takes the host's time, launches no kernel.
    const int64_t extra_gap_ns = is_nccl || action.gpu_ns > 0 ? timeline_->noise.extra_gap_ns(index) : 0;
    const int64_t ready_ns = std::max(times.call_ns + (is_nccl ? pace_->call_ns + pace_->launch_ns : 0),
                                      later(free_ns, (is_nccl ? pace_->gap_ns : 0) + extra_gap_ns));
    times.ready_ns = ready_ns;
    times.start_ns =
        later(ready_ns, action.gpu_ns == kNever ? kNever : timeline_->noise.compute_ns(index, action.gpu_ns));
    kernels_[index].now_ns = times.start_ns;
    kernels_[index].next_task = action.first_task;
    return times.start_ns != kNever;
  }

  // Advances a kernel by one stage, or ends it if no stage is left.
  void move(int32_t index) {
    const Action& action = program_->actions[index];
    Kernel& kernel = kernels_[index];
    if (kernel.now_ns == kNever && !start(index)) {
      return;
    }
    if (kernel.next_task == action.first_task + action.n_tasks) {
      end(index);
      return;
    }
    const int64_t start_ns = kernel.now_ns;
    const int32_t first = std::exchange(kernel.next_task, timeline_->stage_end(action, kernel.next_task));
    kernel.n_running = kernel.stage_size = kernel.next_task - first;
    for (int32_t task = first; task < kernel.next_task; ++task) {
      participants_[task].action = index;
      arrive(task, start_ns);
    }
  }

  [[nodiscard]] bool is_eager(int32_t task) const { return (program_->tasks[task].flags & Task::kEager) != 0; }

  // Notes that a task has started. When the last task of a match arrives, they all begin to transfer.
  void arrive(int32_t index, int64_t now_ns) {
    const Task& task = program_->tasks[index];
    const Match& match = program_->matches[task.match];
    Rendezvous& rendezvous = rendezvous_[task.match];
    timeline_->tasks[index].start_ns = now_ns;
    rendezvous.last_arrival_ns = std::max(rendezvous.last_arrival_ns, now_ns);
    participants_[index].next = std::exchange(rendezvous.first_participant, index);
    if (is_eager(index)) {
      end_task(index, now_ns);
    }
    if (++rendezvous.n_arrived != match.n_parties) {
      return;
    }
    if (match.data_ns > 0 && match.transfer_ns != kNever) {
      add_to_network(task.match);
    } else {
      end_match(task.match);
    }
  }

  // Goes on to the next end of a transfer on the network. Returns false if there is none.
  bool advance_network() {
    auto ended = network_->advance();
    if (!ended) {
      return false;
    }
    if (!ended->delays.empty()) {
      timeline_->link_delays.resize(program_->matches.size());
      timeline_->link_delays[ended->match] = std::move(ended->delays);
    }
    end_match(ended->match);
    return true;
  }

  void add_to_network(int32_t index) {
    const Match& match = program_->matches[index];
    double n_ranks = 0;
    parties_.clear();
    for (int32_t task = rendezvous_[index].first_participant; task != kNone; task = participants_[task].next) {
      const int32_t action = participants_[task].action;
      parties_.push_back({program_->actions[action].member, &program_->tasks[task]});
      // The network counts how many ranks a transfer keeps busy. A rank with n transfers at once gives each 1/n.
      n_ranks += 1.0 / kernels_[action].stage_size;
    }
    const int64_t data_ns = timeline_->noise.transfer_ns(index, match.data_ns);
    const int64_t latency_ns = std::max<int64_t>(match.transfer_ns - match.data_ns, 0);
    Network::Transfer transfer{index, n_ranks, data_ns, latency_ns, match.limit};
    if (!has_contention_) {
      network_->count_alone(transfer);
      end_match(index);
      return;
    }
    network_->add(std::move(transfer), match, parties_, rendezvous_[index].last_arrival_ns);
  }

  void end_match(int32_t index) {
    const Rendezvous& rendezvous = rendezvous_[index];
    for (int32_t task = rendezvous.first_participant; task != kNone; task = participants_[task].next) {
      if (!is_eager(task)) {
        end_task(task, rendezvous.last_arrival_ns);
      }
    }
  }

  // Sets the end of a task whose transfer began at `from_ns`, and lets its kernel go on if it was the last.
  void end_task(int32_t index, int64_t from_ns) {
    const Task& task = program_->tasks[index];
    const Match& match = program_->matches[task.match];
    if (match.transfer_ns == kNever) {
      return;
    }
    Timeline::TaskTimes& times = timeline_->tasks[index];
    const int64_t transfer_ns = timeline_->noise.transfer_ns(task.match, match.transfer_ns);
    // The ranks of a real collective do not all end at the same moment, so a task may end before its match.
    const int64_t early_ns = task.early_ns + timeline_->noise.early_ns(index, transfer_ns);
    times.transfer_start_ns = from_ns;
    times.end_ns = (task.flags & Task::kStalls) != 0 ? kNever : from_ns + std::max<int64_t>(transfer_ns - early_ns, 0);
    const int64_t end_ns = later(times.end_ns, timeline_->extra_ns(index, match.channels));
    if (end_ns != kNever) {
      Kernel& kernel = kernels_[participants_[index].action];
      kernel.now_ns = std::max(kernel.now_ns, end_ns);
      if (--kernel.n_running == 0) {
        runnable_.push_back(participants_[index].action);
      }
    }
  }

  // Ends a kernel, and lets the kernels and the host that wait for it go on.
  void end(int32_t index) {
    const Kernel& kernel = kernels_[index];
    timeline_->actions[index].end_ns = kernel.now_ns;
    for (int32_t waiter = kernel.first_waiter; waiter != kNone; waiter = kernels_[waiter].next_waiter) {
      runnable_.push_back(waiter);
    }
    Host& host = hosts_[program_->actions[index].rank];
    host.device_done_ns = std::max(host.device_done_ns, kernel.now_ns);
    --host.n_open;
    issue(host);
  }

  const Pace* pace_;
  Network* network_;
  Timeline* timeline_;
  const Program* program_;
  bool has_contention_;
  std::vector<Host> hosts_;
  std::vector<Kernel> kernels_;
  std::vector<Participant> participants_;
  std::vector<Rendezvous> rendezvous_;
  std::vector<int32_t> runnable_;
  std::vector<Network::Party> parties_;  // Scratch space.
};

Scheduler::Scheduler(size_t n_ranks, const Pace& pace, Network network)
    : pace_(pace),
      network_(std::move(network)),
      host_ns_(n_ranks),
      device_ns_(static_cast<size_t>(pace.run_ahead) + 1, host_ns_) {}

std::unique_ptr<Timeline> Scheduler::schedule(Program program) {
  check(program, host_ns_.size());
  std::vector<Timeline::ActionTimes> actions(program.actions.size());
  std::vector<Timeline::TaskTimes> tasks(program.tasks.size());
  std::vector<int32_t> first(host_ns_.size(), kNone);
  for (auto index = static_cast<int32_t>(actions.size()); index-- > 0;) {
    actions[index].next = std::exchange(first[program.actions[index].rank], index);
  }
  auto timeline = std::make_unique<Timeline>(
      Timeline{std::move(program), Noise(pace_, step_++), std::move(actions), std::move(tasks), std::move(first)});
  Pass pass(*this, *timeline);
  pass.run();
  device_ns_.push_back(std::move(device_ns_.front()));
  device_ns_.pop_front();
  for (size_t rank = 0; rank < host_ns_.size(); ++rank) {
    host_ns_[rank] = pass.host_ns(rank);
    device_ns_.back()[rank] = pass.device_ns(rank);
  }
  return timeline;
}

std::pair<int64_t, int64_t> Scheduler::next_calls_ns() const {
  int64_t earliest_ns = kNever;
  int64_t latest_ns = 0;
  for (size_t rank = 0; rank < host_ns_.size(); ++rank) {
    const int64_t next_ns = std::max(host_ns_[rank], device_ns_.front()[rank]);
    earliest_ns = std::min(earliest_ns, next_ns);
    latest_ns = std::max(latest_ns, next_ns == kNever ? 0 : next_ns);
  }
  return {earliest_ns, latest_ns};
}

int64_t Scheduler::done_ns(size_t rank) const { return std::max(host_ns_[rank], device_ns_.back()[rank]); }

}  // namespace ncclprof::sim
