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

struct Tally {
  int64_t count = 0;
  int64_t total = 0;
  int64_t least = INT64_MAX;
  int64_t most = 0;
};

}  // namespace

Histogram make_histogram(const int64_t* values, const Grouping& groups) {
  HashTable table;
  std::vector<Tally> tallies;
  const int64_t* const group = groups.group;
  const auto key_of = [=](size_t row) {
    return (static_cast<uint64_t>(group[row]) << kBucketBits) | bucket_of(values[row]);
  };
  for (size_t row = 0, n_rows = groups.n_rows; row < n_rows;) {
    if (values[row] < 0) {
      ++row;
      continue;
    }
    const uint64_t key = key_of(row);
    const size_t place = table.number_of(static_cast<int64_t>(key));
    if (place == tallies.size()) {
      tallies.emplace_back();
    }
    // A run of rows in one bucket needs only one lookup. A negative value has another key, and so ends the run.
    Tally tally = tallies[place];
    for (; row < n_rows && key_of(row) == key; ++row) {
      const int64_t value = values[row];
      tally = {tally.count + 1, format::plus(tally.total, value), std::min(tally.least, value),
               std::max(tally.most, value)};
    }
    tallies[place] = tally;
  }
  Histogram out;
  for (size_t place = 0; place < tallies.size(); ++place) {
    const auto key = static_cast<uint64_t>(table.values()[place]);
    out.group.push_back(static_cast<int64_t>(key >> kBucketBits));
    out.middle.push_back(middle_of(static_cast<uint16_t>(key)));
    out.count.push_back(tallies[place].count);
    out.total.push_back(tallies[place].total);
    out.least.push_back(tallies[place].least);
    out.most.push_back(tallies[place].most);
  }
  return out;
}

}  // namespace ncclprof::reader
