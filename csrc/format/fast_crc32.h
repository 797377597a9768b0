// The CRC-32 for the reader, which checks every byte of a trace twice: in its survey, and when it decodes.
#pragma once

#include <cstdint>
#include <string_view>

namespace ncclprof::format {

// Returns the same as `crc32`, but many times sooner on a processor that has carry-less multiplication.
uint32_t fast_crc32(uint32_t previous, std::string_view bytes);

}  // namespace ncclprof::format
