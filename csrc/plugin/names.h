// Interns NCCL's strings, such as "AllReduce", as one-byte numbers. Records then stay small, and outlive the
// strings.
//
// Callbacks do this for every operation, so it takes no lock. NCCL's strings are nearly always constants, and those
// are looked up by their address alone. Any other string is compared by its content each time.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "abi/vocabulary.h"
#include "plugin/likely.h"

namespace ncclprof::plugin {

using Name = uint8_t;

namespace names {

constexpr Name kNone = 0;
// Functions and data types have the same numbers in every process, which sampling relies on.
constexpr Name kFirstFunc = 1;
constexpr Name kBroadcast = kFirstFunc;
constexpr Name kAllGather = kFirstFunc + 2;
constexpr Name kReduceScatter = kFirstFunc + 3;
constexpr Name kSend = kFirstFunc + 6;
constexpr Name kFirstDtype = kFirstFunc + abi::kFuncs.size();

// A cache of the strings that are known to be constants. Each entry is `(address << 8) | name`.
inline std::array<std::atomic<uint64_t>, 4096> constants;

[[gnu::cold]] Name find_by_content(const char* text);

// Returns the number of a string. It is kNone for a null pointer, or if the table of names is full.
[[gnu::always_inline]] inline Name of(const char* text) {
  // A null pointer finds an empty entry, and so kNone.
  const auto address = reinterpret_cast<uint64_t>(text);
  const uint64_t entry = constants[address % constants.size()].load(std::memory_order_acquire);
  return likely(entry >> 8U == address) ? static_cast<Name>(entry) : find_by_content(text);
}

// Returns the string that a number stands for, or null for kNone.
const char* text(Name name);

// Returns the size of one element. NCCL calls uint8 "Unknown", so one byte is right for a type that is not listed.
inline uint64_t element_bytes(Name dtype) {
  const size_t index = size_t{dtype} - kFirstDtype;
  return index < abi::kDtypeBytes.size() ? abi::kDtypeBytes[index] : 1;
}

// Declares that the strings in the read-only segments of the library that holds `code` never change. Any other
// address may be reused for other text. Call this with the init lock held, and before `of`.
void trust_constants_of(const void* code);

}  // namespace names
}  // namespace ncclprof::plugin
