// The plugin's rare events: init, finalize, fork, exit, and the requests of a stand-in (a program that calls the plugin
// in place of NCCL, such as the simulator).
//
// Unlike the callbacks, this code may lock and allocate. The first init creates the Engine, which owns the buffer and
// the thread that writes the trace. Each init adds one Context. No exception leaves these functions.
#pragma once

#include "abi/stand_in.h"
#include "abi/vocabulary.h"
#include "plugin/handle.h"

namespace ncclprof::plugin {

// Handles NCCL's init. It always sets a context that is not null, and asks for no events if recording is
// impossible. `caller` is an address inside the library that called init.
void open_context(int version, const abi::Membership& membership, const void* caller, void** context,
                  int* mask) noexcept;
// Handles NCCL's finalize. After the last one it waits briefly for the writer.
void close_context(Handle handle) noexcept;
const abi::StandIn& stand_in();

}  // namespace ncclprof::plugin
