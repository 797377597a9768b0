#include "reader/groups.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "format/wire.h"
#include "reader/hash_table.h"

// x86-64 can compare and multiply 64-bit integers in vectors only with these extensions, so such loops are built
// twice. The loader picks one.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define NCCL_PROF_VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define NCCL_PROF_VECTORIZED
#endif

namespace ncclprof::reader {
namespace {

// Codes that are at most this many times the number of rows are looked up in a plain table, and others are hashed.
constexpr uint64_t kTableEntriesPerRow = 8;
constexpr uint64_t kMaxCode = uint64_t{1} << 62U;

// Replaces each value with its place among the distinct values, and returns how many there are.
uint64_t rank_by_hashing(Column& values) {
  HashTable table;
  int64_t previous = values[0];
  uint32_t number = table.number_of(previous);
  for (int64_t& value : values) {
    if (value != previous) {
      previous = value;
      number = table.number_of(value);
    }
    value = number;
  }
  std::vector<std::pair<int64_t, uint32_t>> sorted;
  sorted.reserve(table.values().size());
  for (const int64_t value : table.values()) {
    sorted.emplace_back(value, static_cast<uint32_t>(sorted.size()));
  }
  // The values come in long rising runs, on which a merge sort is quick.
  std::stable_sort(sorted.begin(), sorted.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<uint32_t> place(sorted.size());
  for (size_t i = 0; i < sorted.size(); ++i) {
    place[sorted[i].second] = static_cast<uint32_t>(i);
  }
  for (int64_t& value : values) {
    value = place[static_cast<size_t>(value)];
  }
  return sorted.size();
}

// Does the same for codes that are known to be from 0 and below `n_codes`.
uint64_t rank_codes(Column& codes, uint64_t n_codes) {
  if (n_codes > kTableEntriesPerRow * codes.size()) {
    return rank_by_hashing(codes);
  }
  std::vector<uint32_t> place(n_codes);
  for (const int64_t code : codes) {
    place[static_cast<size_t>(code)] = 1;
  }
  uint32_t n_used = 0;
  for (uint32_t& entry : place) {
    n_used += std::exchange(entry, n_used);
  }
  if (n_used < n_codes) {
    for (int64_t& code : codes) {
      code = place[static_cast<size_t>(code)];
    }
  }
  return n_used;
}

template <class T>
NCCL_PROF_VECTORIZED std::pair<int64_t, int64_t> range_of(const T* values, size_t n_rows) {
  T low = values[0];
  T high = values[0];
  for (size_t row = 0; row < n_rows; ++row) {
    low = std::min(low, values[row]);
    high = std::max(high, values[row]);
  }
  return {low, high};
}

template <class T>
NCCL_PROF_VECTORIZED void append_digit(int64_t* codes, const T* key, size_t n_rows, int64_t low, int64_t base) {
  for (size_t row = 0; row < n_rows; ++row) {
    codes[row] = (codes[row] * base) + (key[row] - low);
  }
}

// Appends a key to codes that are below `n_codes`, as one more digit, and returns their new limit. If that would
// overflow, the codes and then the key are made dense first.
template <class T>
uint64_t append_key(Column& codes, uint64_t n_codes, const T* key) {
  const size_t n_rows = codes.size();
  const auto [low, high] = range_of(key, n_rows);
  uint64_t largest_digit = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
  if (largest_digit == 0) {
    return n_codes;
  }
  if (largest_digit >= kMaxCode / n_codes && n_codes > n_rows) {
    n_codes = rank_codes(codes, n_codes);
  }
  if (largest_digit >= kMaxCode / n_codes) {
    Column dense_key(key, key + n_rows);
    largest_digit = rank_by_hashing(dense_key) - 1;
    append_digit(codes.data(), dense_key.data(), n_rows, 0, static_cast<int64_t>(largest_digit + 1));
  } else {
    append_digit(codes.data(), key, n_rows, low, static_cast<int64_t>(largest_digit + 1));
  }
  return n_codes * (largest_digit + 1);
}

void require_not_negative(int64_t group) {
  if (group < 0) {
    throw std::invalid_argument("a group's number is negative");
  }
}

// Combines `value_of(row)` over each group. The result grows as groups come, which saves a pass to count them.
template <class ValueOf, class Combine>
Column reduce(const Grouping& groups, int64_t empty, ValueOf value_of, Combine combine) {
  Column result(groups.min_groups, empty);
  const int64_t* const group = groups.group;
  for (size_t row = 0, n_rows = groups.n_rows; row < n_rows;) {
    const int64_t number = group[row];
    if (groups[row] >= result.size()) {
      require_not_negative(number);
      result.resize(groups[row] + 1, empty);
    }
    // A run of one group is combined in a register, since each row would otherwise wait for the last one's store.
    int64_t& entry = result[groups[row]];
    int64_t value = entry;
    for (; row < n_rows && group[row] == number; ++row) {
      value = combine(value, value_of(row));
    }
    entry = value;
  }
  return result;
}

constexpr auto kMax = [](int64_t a, int64_t b) { return std::max(a, b); };
constexpr auto kMin = [](int64_t a, int64_t b) { return std::min(a, b); };
constexpr auto kSum = [](int64_t a, int64_t b) { return format::plus(a, b); };

// Returns the value that a sort would put at `place`. It overwrites both ranges.
//
// This is a quickselect whose passes have no branches. On noisy times those of std::nth_element are mispredicted.
int64_t select(int64_t* values, int64_t* spare, size_t n_values, size_t place) {
  constexpr int kMaxPasses = 64;  // Only values that were arranged to defeat the pivots need more.
  for (int pass = 0; pass < kMaxPasses; ++pass) {
    const int64_t a = values[0];
    const int64_t b = values[n_values / 2];
    const int64_t pivot = std::max(std::min(a, b), std::min(std::max(a, b), values[n_values - 1]));
    size_t n_below = 0;
    size_t n_above = 0;
    for (size_t i = 0; i < n_values; ++i) {
      const int64_t value = values[i];
      values[n_below] = spare[n_above] = value;
      n_below += value < pivot ? 1 : 0;
      n_above += value > pivot ? 1 : 0;
    }
    if (place < n_below) {
      n_values = n_below;
    } else if (place < n_values - n_above) {
      return pivot;
    } else {
      place -= n_values - n_above;
      n_values = n_above;
      std::swap(values, spare);
    }
  }
  std::nth_element(values, values + place, values + n_values);
  return values[place];
}

}  // namespace

Column factorize(const std::vector<KeyColumn>& keys, size_t n_rows) {
  Column codes(n_rows);
  if (n_rows == 0) {
    return codes;
  }
  uint64_t n_codes = 1;
  for (const KeyColumn& key : keys) {
    n_codes = std::visit([&](const auto* values) { return append_key(codes, n_codes, values); }, key);
  }
  if (n_codes > 1) {
    rank_codes(codes, n_codes);
  }
  return codes;
}

Column group_max(const int64_t* values, const Grouping& groups) {
  return reduce(groups, kLowest, [=](size_t row) { return values[row]; }, kMax);
}

Column group_min(const int64_t* values, const Grouping& groups) {
  const auto known = [=](size_t row) { return values[row] == format::kUnknown ? kHighest : values[row]; };
  return reduce(groups, kHighest, known, kMin);
}

Column group_sum(const int64_t* values, const Grouping& groups) {
  return reduce(groups, 0, [=](size_t row) { return values[row]; }, kSum);
}

Column group_count(const Grouping& groups) {
  return reduce(groups, 0, [](size_t /*row*/) { return 1; }, kSum);
}

Column first_rows(const Grouping& groups) {
  return reduce(groups, kHighest, [](size_t row) { return static_cast<int64_t>(row); }, kMin);
}

Column lower_median(const int64_t* values, const Grouping& groups) {
  const Column counts = group_count(groups);
  std::vector<size_t> next(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
  Column by_group(groups.n_rows);
  for (size_t row = 0; row < groups.n_rows; ++row) {
    by_group[next[groups[row]]++] = values[row];
  }
  Column medians(counts.size());
  Column spare;
  for (size_t group = 0; group < counts.size(); ++group) {
    if (const auto n_values = static_cast<size_t>(counts[group]); n_values > 0) {
      spare.resize(std::max(spare.size(), n_values));
      medians[group] = select(&by_group[next[group] - n_values], spare.data(), n_values, (n_values - 1) / 2);
    }
  }
  return medians;
}

Column running_max(const int64_t* values, const int64_t* within, size_t n_rows) {
  Column result(values, values + n_rows);
  for (size_t row = 1; row < n_rows; ++row) {
    if (within[row] == within[row - 1]) {
      result[row] = std::max(result[row], result[row - 1]);
    }
  }
  return result;
}

Column ordinals(const Grouping& groups, const int64_t* within) {
  Column result(groups.n_rows);
  std::vector<size_t> latest_row;
  for (size_t row = 0; row < groups.n_rows; ++row) {
    if (groups[row] >= latest_row.size()) {
      require_not_negative(groups.group[row]);
      latest_row.resize(groups[row] + 1, SIZE_MAX);
    }
    const size_t earlier = std::exchange(latest_row[groups[row]], row);
    if (earlier != SIZE_MAX && (within == nullptr || within[earlier] == within[row])) {
      result[row] = result[earlier] + 1;
    }
  }
  return result;
}

}  // namespace ncclprof::reader
