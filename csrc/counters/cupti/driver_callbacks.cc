#include "counters/cupti/driver_callbacks.h"

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "counters/cupti/libraries.h"

// These are declared here because cupti_callbacks.h needs the CUDA compiler's headers, which the
// packages of CUPTI and the CUDA runtime lack. They are looked up at run time, and never linked.
// NOLINTBEGIN(readability-identifier-naming): CUPTI's names.
extern "C" {
CUptiResult cuptiSubscribe(void** subscriber, void (*callback)(void*, int, uint32_t, const void*), void* user);
CUptiResult cuptiUnsubscribe(void* subscriber);
CUptiResult cuptiEnableDomain(uint32_t enable, void* subscriber, int domain);
CUptiResult cuptiEnableCallback(uint32_t enable, void* subscriber, int domain, uint32_t id);
CUptiResult cuptiGetDeviceId(CUcontext context, uint32_t* device);
}
// NOLINTEND(readability-identifier-naming)

namespace ncclprof::counters::cupti {
namespace {

// In this domain, a callback's data begins with an int that says whether the call begins or ends.
constexpr int kDriverApiDomain = 1;
constexpr int kApiEnter = 0;
// In this domain, it begins with the context.
constexpr int kResourceDomain = 3;
constexpr uint32_t kContextCreated = 1;

// Calls that began before the tracking cannot be seen, so tracking starts with a sleep of this length to let them end.
// A launch leaves the driver within microseconds.
constexpr std::chrono::milliseconds kTimeToLeaveDriver{20};
// A pause waits this long for other threads to leave the driver. A call that lasts longer is waiting for the GPU, and
// holds no lock while it does.
constexpr std::chrono::seconds kMaxCallWait{1};
// Paused threads go on after this much more time. Stopping the sampling waits for the GPU, whose kernel may need a
// launch from one of them.
constexpr std::chrono::seconds kMaxPause{2};

struct Watcher {
  int device;
  std::function<void()> action;  // Empty once it has run.
};

struct State {
  std::mutex subscription_lock;
  void* subscriber = nullptr;
  int n_users = 0;  // The objects that share the subscription.
  bool tracks_calls = false;

  std::mutex watchers_lock;  // It is held while an action runs.
  std::list<Watcher> watchers;

  std::mutex pause_lock;
  std::condition_variable changed;
  int n_pauses = 0;
  std::chrono::steady_clock::time_point pause_deadline;
  int n_threads_inside = 0;
  // This grows whenever tracking begins, which cancels the earlier calls whose ends were not seen.
  uint64_t tracking_round = 0;
};

// The state is never destroyed, since the driver may call back while the process exits.
State& state() {
  static auto* one = new State;
  return *one;
}

thread_local CUcontext new_context = nullptr;
thread_local int n_own_pauses = 0;
thread_local int call_depth = 0;  // One driver call may make another.
thread_local uint64_t round_of_call = 0;

// Returns how many tracked calls this thread is in. The caller holds `pause_lock`.
int& own_call_depth() {
  if (std::exchange(round_of_call, state().tracking_round) != state().tracking_round) {
    call_depth = 0;
  }
  return call_depth;
}

// Counts the threads that are inside the driver. During another thread's pause, it makes this one wait as it enters.
void on_driver_call(bool is_beginning) {
  std::unique_lock hold(state().pause_lock);
  if (is_beginning) {
    while (own_call_depth() == 0 && n_own_pauses == 0 && state().n_pauses > 0 &&
           std::chrono::steady_clock::now() < state().pause_deadline) {
      state().changed.wait_until(hold, state().pause_deadline);
    }
    state().n_threads_inside += own_call_depth()++ == 0 ? 1 : 0;
  } else if (own_call_depth() > 0) {
    state().n_threads_inside -= --own_call_depth() == 0 ? 1 : 0;
    state().changed.notify_all();
  }
}

void on_context_created(CUcontext context) {
  uint32_t device = 0;
  if (NCCL_PROF_CUPTI(cuptiGetDeviceId)(context, &device) != CUPTI_SUCCESS) {
    return;
  }
  const std::scoped_lock hold(state().watchers_lock);
  new_context = context;
  for (Watcher& watcher : state().watchers) {
    if (watcher.device == static_cast<int>(device) && watcher.action) {
      std::exchange(watcher.action, nullptr)();
    }
  }
  new_context = nullptr;
}

void on_callback(void* /*user*/, int domain, uint32_t id, const void* data) try {
  if (domain == kResourceDomain && id == kContextCreated) {
    on_context_created(*static_cast<const CUcontext*>(data));
  } else if (domain == kDriverApiDomain) {
    on_driver_call(*static_cast<const int*>(data) == kApiEnter);
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): no exception may reach the driver.
}

// Returns false if another tool is the subscriber. It does not initialise the driver.
bool subscribe() {
  const std::scoped_lock hold(state().subscription_lock);
  if (state().n_users == 0 &&
      NCCL_PROF_CUPTI(cuptiSubscribe)(&state().subscriber, on_callback, nullptr) != CUPTI_SUCCESS) {
    return false;
  }
  ++state().n_users;
  return true;
}

void unsubscribe() {
  const std::scoped_lock hold(state().subscription_lock);
  if (--state().n_users == 0) {
    // The driver's domain is left enabled on purpose. If it is disabled while a thread is inside a
    // call, CUPTI 13.0 never again reports the beginning of a call on that thread, to any subscriber.
    NCCL_PROF_CUPTI(cuptiUnsubscribe)(state().subscriber);
    state().tracks_calls = false;
  }
}

class ContextWatch : public Watch {
 public:
  explicit ContextWatch(Watcher watcher) {
    if (!subscribe()) {
      throw Failure(
          "PC sampling cannot wait for CUDA to start, because another profiler has CUPTI's callbacks. Start it "
          "after the program has begun to use the GPU.");
    }
    NCCL_PROF_CUPTI(cuptiEnableCallback)(1, state().subscriber, kResourceDomain, kContextCreated);
    const std::scoped_lock hold(state().watchers_lock);
    entry_ = state().watchers.insert(state().watchers.end(), std::move(watcher));
  }

  ~ContextWatch() override {
    {
      const std::scoped_lock hold(state().watchers_lock);
      state().watchers.erase(entry_);
    }
    unsubscribe();
  }
  ContextWatch(const ContextWatch&) = delete;
  ContextWatch& operator=(const ContextWatch&) = delete;

 private:
  std::list<Watcher>::iterator entry_;
};

}  // namespace

std::unique_ptr<Watch> watch_for_context(int device, std::function<void()> action) {
  return std::make_unique<ContextWatch>(Watcher{device, std::move(action)});
}

CUcontext context_being_created() { return new_context; }

TrackedDriverCalls::TrackedDriverCalls() : is_subscribed_(subscribe()) {
  const std::scoped_lock hold(state().subscription_lock);
  if (is_subscribed_ && !std::exchange(state().tracks_calls, true)) {
    {
      const std::scoped_lock hold_counts(state().pause_lock);
      ++state().tracking_round;
      state().n_threads_inside = 0;
    }
    NCCL_PROF_CUPTI(cuptiEnableDomain)(1, state().subscriber, kDriverApiDomain);
    std::this_thread::sleep_for(kTimeToLeaveDriver);
  }
}

TrackedDriverCalls::~TrackedDriverCalls() {
  if (is_subscribed_) {
    unsubscribe();
  }
}

PausedDriverCalls::PausedDriverCalls() {
  ++n_own_pauses;
  std::unique_lock hold(state().pause_lock);
  ++state().n_pauses;
  state().pause_deadline = std::chrono::steady_clock::now() + kMaxCallWait + kMaxPause;
  state().changed.wait_for(hold, kMaxCallWait,
                           [] { return state().n_threads_inside <= (own_call_depth() > 0 ? 1 : 0); });
}

PausedDriverCalls::~PausedDriverCalls() {
  --n_own_pauses;
  const std::scoped_lock hold(state().pause_lock);
  --state().n_pauses;
  state().changed.notify_all();
}

}  // namespace ncclprof::counters::cupti
