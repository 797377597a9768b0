// Tells whether the end of a stream (one process's files) is enough to show what its ranks were last doing.

#pragma once

#include <cstdint>

#include "format/stream_decoder.h"

namespace ncclprof::reader {

// Returns the host time from which the stream must be read, or INT64_MAX if what has been decoded is enough.
//
// More is needed if a call that was unfinished when the decoded part began may still be so, or if that part has no
// call.
int64_t earliest_needed_ns(const format::DecodedStream& stream);

}  // namespace ncclprof::reader
