#include "reader/histogram.h"

#include <algorithm>
#include <cstring>

#include "format/wire.h"
#include "reader/hash_table.h"

namespace ncclprof::reader {
namespace {

// A float without its 16 lowest bits has 8 significant bits. The 16 bits that remain number its bucket.
constexpr unsigned kDroppedBits = 16;
constexpr unsigned kBucketBits = 32 - kDroppedBits;

uint32_t bucket_of(int64_t value) {
  const auto rounded = static_cast<float>(value);
  uint32_t bits = 0;
  std::memcpy(&bits, &rounded, sizeof bits);
  return bits >> kDroppedBits;
}

int64_t middle_of(uint32_t bucket) {
  const uint32_t bits = (bucket << kDroppedBits) | (1U << (kDroppedBits - 1));
  float middle = 0;
  std::memcpy(&middle, &bits, sizeof middle);
  return static_cast<int64_t>(std::min(middle, static_cast<float>(kHighest)));  // No time comes near that limit.
}

}  // namespace

Histogram make_histogram(const int64_t* values, const Grouping& groups) {
  Histogram out;
  HashTable table;
  for (size_t row = 0; row < groups.n_rows; ++row) {
    const int64_t value = values[row];
    if (value < 0) {
      continue;
    }
    const uint32_t bucket = bucket_of(value);
    const size_t place = table.number_of(static_cast<int64_t>((groups[row] << kBucketBits) | bucket));
    if (place == out.count.size()) {
      out.group.push_back(groups.group[row]);
      out.middle.push_back(middle_of(bucket));
      out.count.push_back(0);
      out.total.push_back(0);
      out.least.push_back(value);
      out.most.push_back(value);
    }
    ++out.count[place];
    out.total[place] = format::plus(out.total[place], value);
    out.least[place] = std::min(out.least[place], value);
    out.most[place] = std::max(out.most[place], value);
  }
  return out;
}

}  // namespace ncclprof::reader
