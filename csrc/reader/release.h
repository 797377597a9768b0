// Makes a decoder forget the records that a reader is finished with. reader/rows.h defines the rows.
#pragma once

#include <cstddef>

#include "format/stream_decoder.h"
#include "reader/rows.h"

namespace ncclprof::reader {

// Forgets the first rows, with their channels. With `is_final`, no more records will come.
void release_rows(format::EventDecoder& decoder, const ChannelRuns& runs, size_t n_rows, bool is_final);

// Forgets the old operations of each of a process's communicators. It keeps all that may be unfinished, and `n_kept`
// before those.
void keep_latest(format::DecodedStream& stream, size_t n_kept);

}  // namespace ncclprof::reader
