// Loads the counters library (csrc/counters/) if the settings ask for samples of the GPU's metrics or program counters
// (PCs), and carries those samples to the thread that writes the trace.
//
// The library calls back on its own threads. Its samples wait in a queue of limited size until the writer takes them.
#pragma once

#include <atomic>

#include "plugin/settings.h"
#include "plugin/stream.h"

namespace ncclprof::plugin::gpu_samples {

// Starts sampling a device. Call it for each new communicator. A problem gives one warning, and the job goes on.
void watch(const Settings& settings, int device) noexcept;
// Stops sampling, and waits a few seconds at most for the last samples to be queued. It does nothing if `n_open`
// shows that a communicator has been created meanwhile.
void stop_unless(const std::atomic<int>* n_open) noexcept;
// Moves the queued samples into the stream. Only the writer calls this.
void write_to(Stream& stream);
// Turns sampling off in the child of a fork, where the library's threads do not exist.
void after_fork_in_child();

}  // namespace ncclprof::plugin::gpu_samples
