#include "sim/member.h"

#include <algorithm>
#include <utility>

#include "host/events.h"

namespace ncclprof::sim {
namespace {

// The simulated GPU's timer advances in steps of this size.
constexpr int64_t kTimerStepNs = 32;

// Returns a made-up address that stands for the action's CUDA stream.
void* stream_of(const Action& action) {
  constexpr uintptr_t kFirstStream = 0x5000'0000;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(kFirstStream + (uintptr_t{action.stream} << 12U));
}

// While this object lives, our own plugin finds its buffer full, if the action is meant to lose records.
class ScopedFullBuffer {
 public:
  ScopedFullBuffer(const host::Plugin& plugin, const Action& action)
      : stand_in_((action.flags & Action::kLosesRecords) != 0 ? plugin.stand_in() : nullptr) {
    set(true);
  }
  ~ScopedFullBuffer() { set(false); }
  ScopedFullBuffer(const ScopedFullBuffer&) = delete;
  ScopedFullBuffer& operator=(const ScopedFullBuffer&) = delete;

 private:
  void set(bool is_full) const {
    if (stand_in_ != nullptr) {
      stand_in_->set_buffer_full(is_full);
    }
  }

  const abi::StandIn* stand_in_;
};

}  // namespace

Member::Member(const MemberSpec& spec, Clock host_clock, Clock gpu_clock, SharedState& shared)
    : spec_(spec),
      host_clock_(host_clock),
      gpu_clock_(gpu_clock),
      shared_(&shared),
      call_events_(spec.comm_id, spec.comm_name, spec.rank),
      release_proxy_(shared.release ? std::make_unique<ReleaseProxy>(*shared.release) : nullptr),
      n_polls_(static_cast<int64_t>((spec.comm_id >> 20U) + (static_cast<uint64_t>(spec.rank) << 32U))) {}

TaskRules Member::rules_for(const Program& program, const Action& action, int32_t task) const {
  return shared_->release ? shared_->release->rules_for(program, action, task) : TaskRules{};
}

void Member::gather_calls(const Playback& playback, const Action& action) {
  const Program& program = playback.timeline->program;
  shared_->calls.clear();
  for (int32_t index = action.first_task; index < action.first_task + action.n_tasks; ++index) {
    const Task& task = program.tasks[index];
    const Match& match = program.matches[task.match];
    const bool is_replay = (action.flags & Action::kReplay) != 0;
    shared_->calls.push_back({task.func, task.dtype, match.algo, match.proto,
                              static_cast<uint8_t>(__builtin_popcountll(match.channels)), task.peer, task.count,
                              is_replay ? shared_->captured.at(task.graph).api_handle : playback.handles[index]});
    shared_->calls.back().is_symmetric = (task.flags & Task::kSymmetric) != 0;
    shared_->calls.back().is_hidden = !rules_for(program, action, index).raises_events;
  }
}

void Member::call(const std::shared_ptr<Playback>& playback, int32_t action) {
  Kernel kernel{playback, action, playback->timeline->program.actions[action].first_task};
  host::with_events(*shared_->plugin, spec_.context, [&](const auto& events) { call(events, kernel); });
  if ((playback->timeline->program.actions[action].flags & Action::kCapture) == 0) {
    n_deferred_ += kernel.is_enqueued ? 0 : 1;
    kernels_.push(std::move(kernel));
  }
}

// NCCL enqueues a replay from a callback when its turn comes. It does the same for a call that queues behind one.
template <class Events>
void Member::call(const Events& events, Kernel& kernel) {
  Playback& playback = *kernel.playback;
  const Action& action = playback.timeline->program.actions[kernel.action];
  const Timeline::ActionTimes& times = playback.timeline->actions[kernel.action];
  const Pace& pace = shared_->pace;
  kernel.enqueue_ns = times.start_ns == kNever ? kNever : std::max(times.call_ns, times.start_ns - pace.gap_ns);
  if ((action.flags & Action::kReplay) != 0) {
    kernel.mask = shared_->captured.at(playback.timeline->program.tasks[action.first_task].graph).mask;
    return;
  }
  kernel.mask = events.mask();
  const ScopedFullBuffer full_buffer(*shared_->plugin, action);
  const bool is_capture = (action.flags & Action::kCapture) != 0;
  gather_calls(playback, action);
  set_clock(times.call_ns);
  void* group =
      call_events_.open(events, shared_->calls, stream_of(action), (action.flags & Action::kGrouped) != 0, is_capture);
  set_clock(times.call_ns + (pace.call_ns / 4));
  void* launch = host::are_all_hidden(shared_->calls) ? nullptr : call_events_.launch(events, group, stream_of(action));
  set_clock(times.call_ns + pace.call_ns);
  events.stop(launch);
  for (int32_t i = 0; i < action.n_tasks; ++i) {
    playback.handles[action.first_task + i] = shared_->calls[i].api_handle;
    if (is_capture) {
      const auto slot = static_cast<size_t>(playback.timeline->program.tasks[action.first_task + i].graph);
      shared_->captured.resize(std::max(shared_->captured.size(), slot + 1));
      shared_->captured.at(slot) = {shared_->calls[i].api_handle, kernel.mask};
    }
  }
  if (release_proxy_) {
    release_proxy_->call(playback.timeline->program, action, events.wants(abi::kKernelCh));
  }
  if (!is_capture && n_deferred_ == 0) {
    kernel.enqueue_ns = times.call_ns + pace.call_ns;
    enqueue(events, kernel);
  }
  events.stop(group);
}

template <class Events>
void Member::enqueue(const Events& events, Kernel& kernel) {
  const Program& program = kernel.playback->timeline->program;
  const Action& action = program.actions[kernel.action];
  // Real NCCL keeps the mask that it read at the call.
  const Events masked = release_proxy_ ? events.with_mask(kernel.mask) : events;
  kernel.is_enqueued = true;
  kernel.has_child_events = call_events_.enqueue(masked, shared_->calls, (action.flags & Action::kReplay) != 0);
  kernel.has_channel_events = (kernel.has_child_events || release_proxy_) && masked.wants(abi::kKernelCh);
  for (int32_t i = 0; i < action.n_tasks; ++i) {
    kernel.playback->handles[action.first_task + i] = shared_->calls[i].handle;
  }
  if (release_proxy_) {
    release_proxy_->enqueue(program, action, kernel.has_channel_events, kernel.playback->handles.data());
  } else if (kernel.has_channel_events) {
    post_to_engine(kernel, abi::self_has_channels(Events::kVersion));
  }
}

void Member::post_to_engine(const Kernel& kernel, bool self_has_channels) {
  const Program& program = kernel.playback->timeline->program;
  const Action& action = program.actions[kernel.action];
  for (int32_t task = action.first_task; task < action.first_task + action.n_tasks; ++task) {
    const host::Channels channels = counted_channels(program, task, self_has_channels);
    grow_device(channels);
    if ((program.tasks[task].flags & Task::kUncounted) != 0) {
      is_shifted_ = true;
    } else {
      engine_.post(kernel.playback->handles[task], channels, shared_channels(program, task, self_has_channels));
    }
  }
}

void Member::grow_device(host::Channels channels) {
  while (device_.size() < host::kMaxChannels && (channels >> device_.size()) != 0) {
    engine_.add_channel(&device_.emplace_back(std::make_unique<DeviceChannel>())->rings);
  }
}

bool Member::build_next_script() {
  script_.clear();
  if (kernels_.empty() || busy_until_ns_ == kNever) {
    return false;
  }
  Kernel& kernel = kernels_.front();
  if (!kernel.is_enqueued) {
    script_.add(kernel.enqueue_ns, ScriptEntry::kEnqueue);
    return kernel.enqueue_ns != kNever;
  }
  const Timeline& timeline = *kernel.playback->timeline;
  const Action& action = timeline.program.actions[kernel.action];
  const int version = shared_->plugin->version();
  const auto wants = [&](abi::Type type) { return abi::is_raised(version, type, shared_->plugin->mask()); };
  const Script::Stage stage{&timeline, kernel.playback->handles.data(), kernel.next_task,
                            timeline.stage_end(action, kernel.next_task), std::max(kernel.enqueue_ns, busy_until_ns_)};
  // The first task's rules hold for the whole stage, which is either one collective or only sends and receives.
  const TaskRules rules = rules_for(timeline.program, action, stage.first);
  stage_has_channels_ = kernel.has_channel_events && rules.raises_events;
  const bool proxy_polls = stage_has_channels_ && abi::proxy_polls_channels(version) && wants(abi::kProxyCtrl);
  const bool has_transfers = kernel.has_child_events && rules.raises_events && wants(abi::kProxyOp);
  // This entry also causes a poll. If the device's count is ahead of the host's, that poll finds the work finished as
  // soon as it is posted.
  if (proxy_polls || has_transfers || is_shifted_ || release_proxy_) {
    script_.add(stage.append_ns, ScriptEntry::kAppend, proxy_polls ? 1 : 0);
  }
  // A real GPU counts sends to self, and work that no one polls.
  if (release_proxy_ ? rules.gpu_counts : kernel.has_channel_events) {
    script_.add_works(stage, release_proxy_ || abi::self_has_channels(version));
  }
  if (has_transfers) {
    script_.add_transfers(stage, spec_, shared_->pid);
  }
  script_.sort();
  poller_is_held_ = (action.flags & Action::kHoldsPoller) != 0;
  kernel.next_task = stage.end;
  const bool is_last = stage.end == action.first_task + action.n_tasks;
  busy_until_ns_ = is_last ? timeline.actions[kernel.action].end_ns : timeline.tasks[stage.end].start_ns;
  if (is_last) {
    kernel.playback.reset();
    kernels_.pop();
  }
  return true;
}

void Member::count_work(const ScriptEntry& entry) {
  const auto timestamp = static_cast<uint64_t>(gpu_clock_.at(entry.time_ns) / kTimerStepNs * kTimerStepNs);
  const bool starts = entry.kind == ScriptEntry::kStarted;
  host::for_each_channel(entry.subject, [&](uint8_t number) {
    if (release_proxy_ && starts) {
      release_proxy_->start_work(number, timestamp, stage_has_channels_);
    } else if (release_proxy_) {
      release_proxy_->end_work(number, timestamp, stage_has_channels_);
    } else if (starts) {
      device_[number]->rings.started.write(++device_[number]->n_started, timestamp);
    } else {
      device_[number]->rings.completed.write(++device_[number]->n_completed, timestamp);
    }
  });
}

template <class Events>
void Member::pass(const Events& events) {
  if (release_proxy_) {
    release_proxy_->pass(events, Noise(shared_->pace, 0).lags_between_reads(n_polls_));
  } else {
    engine_.pass(events);
  }
}

template <class Events>
void Member::apply(const Events& events, const ScriptEntry& entry) {
  if (entry.kind == ScriptEntry::kStarted || entry.kind == ScriptEntry::kCompleted) {
    count_work(entry);
  } else if (entry.kind == ScriptEntry::kMark) {
    script_.transfers()[entry.subject].mark(events, entry.step, entry.mark);
  } else if (entry.kind == ScriptEntry::kEnqueue) {
    Kernel& kernel = kernels_.front();
    const Action& action = kernel.playback->timeline->program.actions[kernel.action];
    const ScopedFullBuffer full_buffer(*shared_->plugin, action);
    gather_calls(*kernel.playback, action);
    // Another thread enqueues the kernel, so this time does not include the poller's lag.
    const int64_t poller_ns = std::exchange(host::supplied_ns, host_clock_.at(entry.time_ns));
    enqueue(events, kernel);
    host::supplied_ns = poller_ns;
    --n_deferred_;
  } else if (const uint64_t n_ops = script_.transfers().size() + entry.subject; n_ops > 0) {
    // This is kAppend, whose subject is 1 if the proxy also polls the channels.
    proxy_.append(events, [&] {
      for (host::Transfer& transfer : script_.transfers()) {
        transfer.start(events);
      }
      return n_ops;
    });
  }
}

void Member::poll(int64_t now_ns) {
  set_clock(now_ns);
  host::with_events(*shared_->plugin, spec_.context, [&](const auto& events) {
    for (bool has_more = true; has_more;) {
      const bool is_due = script_.next() != nullptr && script_.next()->time_ns <= now_ns;
      for (; script_.next() != nullptr && script_.next()->time_ns <= now_ns; script_.advance()) {
        apply(events, *script_.next());
      }
      if (is_due && !poller_is_held_) {
        pass(events);
      }
      has_more = script_.next() == nullptr && build_next_script();
    }
    if (script_.next() == nullptr && busy_until_ns_ != kNever) {
      proxy_.go_to_sleep(events);
    }
  });
}

int64_t Member::next_poll_ns() {
  while (script_.next() == nullptr) {
    if (!build_next_script()) {
      return kNever;
    }
  }
  const ScriptEntry& entry = *script_.next();
  const Noise noise(shared_->pace, 0);
  return entry.time_ns + (entry.kind == ScriptEntry::kEnqueue ? 0 : noise.poll_lag_ns(n_polls_++));
}

void Member::finish(int64_t now_ns, bool finalizes) {
  set_clock(now_ns);
  host::with_events(*shared_->plugin, spec_.context, [&](const auto& events) {
    pass(events);
    if (finalizes && !blocks_destroy()) {
      proxy_.wake(events);
    }
  });
}

}  // namespace ncclprof::sim
