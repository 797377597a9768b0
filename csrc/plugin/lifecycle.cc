#include "plugin/lifecycle.h"

#include <pthread.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "plugin/callbacks.h"
#include "plugin/gpu_samples.h"
#include "plugin/safeguards.h"
#include "plugin/system.h"

namespace ncclprof::plugin {
namespace {

// Sends and receives are numbered for at most this many peers. Before ABI v4, init does not give the number of
// ranks, so there is room for all of these.
constexpr uint32_t kMaxPeers = 1U << 20U;

struct State {
  std::mutex lock;                  // This is "the init lock" that other files refer to.
  std::atomic<bool> failed{false};  // An init has failed and has printed its warning.
  int64_t nccl_version = -1;        // The version of real NCCL, or of the release that a stand-in imitates.
  std::atomic<int> n_open{0};
  std::optional<bool> is_disabled;  // NCCL_PROF_DISABLE, once the first init has read it.
  // The process and the GPU that a stand-in has chosen for the next inits.
  int played_process = 0;
  int played_device = -1;
} state;

void after_fork_in_child() {
  // The child has neither the parent's buffer nor its writer thread. A later init starts again, with new files.
  new (&state) State;
  forget_warnings();
  safeguards::after_fork_in_child();
  labels::after_fork_in_child();
  gpu_samples::after_fork_in_child();
  if (engine.exchange(nullptr) == nullptr) {
    return;
  }
  for (uint32_t number = 1; number < contexts::limit; ++number) {
    contexts::all[number] = nullptr;
  }
  for (Producer& producer : producers::all) {
    producer.owner = 0;
  }
}

[[gnu::constructor]] void on_load() { pthread_atfork(nullptr, nullptr, after_fork_in_child); }

// The library is never unloaded, so this runs at exit only.
[[gnu::destructor]] void on_exit() {
  if (Engine* running = engine.load(); running != nullptr) {
    running->await_write(/*exiting=*/true);
  }
}

// Returns the Engine, and creates it on the first call. The caller holds the init lock.
Engine& running_engine(ProcessIdentity process) {
  if (engine.load() == nullptr) {
    clock::choose_source();
    producers::reset();
    for (size_t unit = 0; unit < kUnits; ++unit) {
      contexts::unmatched[unit] = contexts::dropped[unit] = 0;
    }
    auto fresh = std::make_unique<Engine>();
    if (clock::supplied_ns == nullptr) {
      state.nccl_version = process.nccl_version;
      process.run_id = fresh->settings().run_id;
      fresh->add_process(std::move(process));
      fresh->start_thread();
    }
    engine = fresh.release();
  }
  return *engine.load();
}

void allocate_peer_counts(Context& context) {
  context.n_peers = context.n_ranks > 0 ? std::min(static_cast<uint32_t>(context.n_ranks), kMaxPeers) : kMaxPeers;
  const size_t counts = 2 * size_t{context.n_peers};
  // Mapped pages cost nothing until a peer is used.
  constexpr size_t kMaxHeapCounts = 1024;
  context.peer_counts = counts <= kMaxHeapCounts
                            ? new std::atomic<uint32_t>[counts]()
                            : static_cast<std::atomic<uint32_t>*>(map_zeroed(counts * sizeof(uint32_t)));
}

// Returns whether the user has turned the plugin off. Its init must still succeed: after a failed one, NCCL 2.23 to
// 2.27 print a warning, and 2.30 releases the library twice. With an empty mask, NCCL raises no events.
bool stay_off_if_disabled(int version) {
  const std::scoped_lock hold(state.lock);
  if (!state.is_disabled.has_value()) {
    // A simulation or a replay has no job to protect, and was started to make a trace.
    state.is_disabled = clock::supplied_ns == nullptr && read_is_disabled();
  }
  if (*state.is_disabled) {
    safeguards::agree_with_recording_ranks(version);
  }
  return *state.is_disabled;
}

// Creates and publishes the Context of a new communicator, and asks NCCL for its events.
Handle add_context(int version, const abi::Membership& membership, const void* caller, int* nccl_mask) {
  // Do this before taking our lock. These calls take the loader's lock, whose holder may be waiting for ours.
  const bool is_real = clock::supplied_ns == nullptr;
  ProcessIdentity process = is_real && engine.load() == nullptr ? identify_process(caller) : ProcessIdentity{};
  const GpuIdentity gpu = is_real ? identify_gpu() : GpuIdentity{};

  const std::scoped_lock hold(state.lock);
  const uint32_t number = contexts::limit;
  if (number == kMaxContexts) {
    throw std::length_error("this process has made too many communicators");
  }
  const Settings& settings = running_engine(std::move(process)).settings();
  names::trust_constants_of(caller);
  auto context = std::make_unique<Context>();
  const safeguards::Library library{version, state.nccl_version, is_real, is_real || state.nccl_version >= 0};
  context->abi = version;
  context->mask = safeguards::choose_events(library, membership, settings);
  context->nccl_mask = nccl_mask;
  context->process = state.played_process;
  context->n_ranks = std::max(membership.n_ranks, 0);
  context->n_nodes = std::max(membership.n_nodes, 0);
  context->started_ns = clock::now_ns();
  context->sample = settings.sample;
  context->min_bytes = settings.min_bytes;
  context->gpu = is_real ? gpu : GpuIdentity{state.played_device, {}, {}, {}};
  if (abi::init_has_identity(version)) {
    identify(*context, membership.comm_id, membership.rank, membership.name);
  }
  allocate_peer_counts(*context);
  safeguards::find_ranks_sharing_gpu(*context);
  contexts::all[number] = context.release();
  contexts::limit = number + 1;
  ++state.n_open;
  safeguards::write_nccl_mask(*contexts::all[number]);
  return {Kind::kContext, number};
}

// The next six functions implement abi::StandIn, which describes them.
void use_clock(const int64_t* now_ns) {
  const std::scoped_lock hold(state.lock);
  if (engine.load() == nullptr) {
    clock::supplied_ns = now_ns;
  }
}

int add_process(const abi::PlayedProcess* played) try {
  const std::scoped_lock hold(state.lock);
  if (clock::supplied_ns == nullptr) {
    return -1;
  }
  const auto text = [](const char* value) { return value != nullptr ? value : ""; };
  ProcessIdentity process;
  process.source = text(played->source);
  process.host = text(played->host);
  process.run_id = text(played->run_id);
  process.pid = played->pid;
  process.launcher_rank = played->launcher_rank;
  process.nccl_version = played->nccl_version;
  process.unix_offset_ns = played->unix_offset_ns;
  return running_engine({}).add_process(std::move(process));
} catch (const std::exception&) {
  return -1;
}

void play(int process, int device) {
  const std::scoped_lock hold(state.lock);
  state.played_process = process;
  state.played_device = device;
}

void play_release(int64_t nccl_version) {
  const std::scoped_lock hold(state.lock);
  state.nccl_version = nccl_version;
}

int flush(int process, bool exited) try {
  Engine* running = engine.load();
  return running != nullptr && clock::supplied_ns != nullptr ? running->write_now(process, exited) : EINVAL;
} catch (const std::exception&) {
  return ENOMEM;
}

void set_buffer_full(bool is_full) {
  Engine* running = engine.load();
  if (Producer* producer = running != nullptr ? producers::find_or_adopt() : nullptr; producer != nullptr) {
    running->set_buffer_full(is_full);
    producer->issues.set_closed(is_full);
  }
}

}  // namespace

// NOLINTBEGIN(readability-non-const-parameter): the mask is stored atomically.
void open_context(int version, const abi::Membership& membership, const void* caller, void** context,
                  int* mask) noexcept {
  prepare_for_exceptions();
  Handle opened(Kind::kContext, 0);
  try {
    if (!stay_off_if_disabled(version)) {
      opened = add_context(version, membership, caller, mask);
      if (clock::supplied_ns == nullptr) {
        gpu_samples::watch(engine.load()->settings(), contexts::find(opened)->gpu.device);
      }
    }
  } catch (const std::exception& error) {
    if (!state.failed.exchange(true)) {
      warn_without_memory("a communicator is not being profiled", error.what());
    }
  }
  if (context != nullptr) {
    *context = opened.opaque();
  }
  if (mask != nullptr && engine.load() == nullptr) {
    __atomic_store_n(mask, 0, __ATOMIC_RELAXED);
  }
}

// NOLINTEND(readability-non-const-parameter)

void close_context(Handle handle) noexcept {
  Context* context = handle.kind() == Kind::kContext ? contexts::find(handle) : nullptr;
  int64_t open = format::kUnknown;
  if (context == nullptr || !context->closed_ns.compare_exchange_strong(open, clock::now_ns())) {
    return;
  }
  // Write everything now, because the process may leave by _exit, which runs no destructor. Python's
  // multiprocessing does that.
  if (--state.n_open == 0) {
    gpu_samples::stop_unless(&state.n_open);
    engine.load()->await_write(/*exiting=*/false);
  }
}

const abi::StandIn& stand_in() {
  static constexpr abi::StandIn kTable = {use_clock, add_process, play, flush, set_buffer_full, play_release};
  return kTable;
}

}  // namespace ncclprof::plugin
