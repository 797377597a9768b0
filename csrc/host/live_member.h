// One rank of one communicator (a "member") in a live run, where this code takes NCCL's place but uses a real device
// and the real clock.
//
// It raises the events of the rank's calls, and owns the progress engine that polls the device's rings. host/rings.h
// explains rings and works.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "host/call_events.h"
#include "host/plugin.h"
#include "host/poller.h"
#include "host/progress.h"
#include "host/proxy_events.h"

namespace ncclprof::host {

struct LiveCall : Call {
  Channels channels = 0;
  // True if it shares one work with the previous call, on the channels that both use.
  bool is_same_work = false;
  // `enqueue` sets the next two fields.
  Channels watched = 0;  // The channels that the progress engine polls for this call.
  Channels works = 0;    // Those of them on which the device must count one more work.
};

// One thread makes the calls, while a Poller's thread calls `pass`.
class LiveMember final : public Pollable {
 public:
  // `rings` points to kMaxChannels zeroed entries, which must outlive the polling.
  LiveMember(const Plugin& plugin, void* context, const abi::Membership& comm, const ChannelRings* rings);

  // Raises the events of a group of calls. `enqueues` is false for a capture, which is never enqueued, and for a
  // call that must queue behind a replay, which is enqueued later.
  void call(std::vector<LiveCall>& calls, void* stream, bool grouped, bool captured, bool enqueues);
  // Enqueues calls that were made earlier: a graph's replay, or calls that queued behind one.
  void enqueue(std::vector<LiveCall>& calls, bool is_replay);

  // Returns whether the plugin asks for network transfers. The next two functions raise a transfer's events.
  [[nodiscard]] bool wants_transfers() const;
  void start(Transfer& transfer) const;
  void mark(Transfer& transfer, int step, Transfer::Mark mark) const;

  bool pass() override;
  [[nodiscard]] bool is_idle() const override { return engine_.is_idle(); }

  // Any thread may read these. They are copies of the fields of ProgressEngine::Counts.
  [[nodiscard]] uint64_t n_stopped() const { return n_stopped_.load(std::memory_order_acquire); }
  [[nodiscard]] uint64_t n_overruns() const { return n_overruns_.load(std::memory_order_relaxed); }

 private:
  template <class Events>
  void enqueue(const Events& events, std::vector<Call>& plain, std::vector<LiveCall>& calls, bool is_replay);

  const Plugin* plugin_;
  void* context_;
  int rank_;
  CallEvents call_events_;
  ProgressEngine engine_;
  std::atomic<uint64_t> n_stopped_{0};
  std::atomic<uint64_t> n_overruns_{0};
};

}  // namespace ncclprof::host
