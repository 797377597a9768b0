#include "reader/groups.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "format/wire.h"
#include "reader/hash_table.h"
#include "reader/vectorized.h"

namespace ncclprof::reader {
namespace {

// `factorize` packs each row's keys into one integer, its code, with a digit for each key. If the range of the codes is
// at most this many times the number of rows, they are looked up in a plain table. Otherwise they are hashed.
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
  T low = std::numeric_limits<T>::max();
  T high = std::numeric_limits<T>::min();
  for (size_t row = 0; row < n_rows; ++row) {
    const T value = values[row];
    low = value < low ? value : low;
    high = value > high ? value : high;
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
    n_codes = std::max<uint64_t>(rank_codes(codes, n_codes), 1);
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

// Returns how many values a result by group has.
size_t count_groups(const Grouping& groups) {
  const auto [lowest, highest] = range_of(groups.group, groups.n_rows);
  if (lowest < 0) {
    throw std::invalid_argument("a group's number is negative");
  }
  return groups.n_rows == 0 ? groups.min_groups : std::max(groups.min_groups, static_cast<size_t>(highest) + 1);
}

template <size_t Count>
bool are_all_equal(const int64_t* values) {
  uint64_t differences = 0;
  for (size_t i = 0; i < Count; ++i) {
    differences |= static_cast<uint64_t>(values[i]) ^ static_cast<uint64_t>(values[0]);
  }
  return differences == 0;
}

// Combines each row's `value_of(row)` into its group's entry in `of_group`.
template <class ValueOf, class Combine>
NCCL_PROF_VECTORIZED void combine_into(int64_t* of_group, const Grouping& groups, int64_t empty, ValueOf value_of,
                                       Combine combine) {
  constexpr size_t kBlockRows = 32;
  const int64_t* const group = groups.group;
  const size_t n_rows = groups.n_rows;
  for (size_t first = 0; first < n_rows; first += kBlockRows) {
    const size_t end = std::min(first + kBlockRows, n_rows);
    if (end - first == kBlockRows && group[first] == group[end - 1] && are_all_equal<kBlockRows>(group + first)) {
      // A block of one group is combined in a register, since each row would otherwise wait for the last one's store.
      int64_t value = empty;
      for (size_t row = 0; row < kBlockRows; ++row) {
        value = combine(value, value_of(first + row));
      }
      of_group[group[first]] = combine(of_group[group[first]], value);
      continue;
    }
    for (size_t row = first; row < end; ++row) {
      of_group[group[row]] = combine(of_group[group[row]], value_of(row));
    }
  }
}

// Combines `value_of(row)` over each group. An empty group gets `empty`.
template <class ValueOf, class Combine>
Column reduce(const Grouping& groups, int64_t empty, ValueOf value_of, Combine combine) {
  Column result(count_groups(groups), empty);
  combine_into(result.data(), groups, empty, value_of, combine);
  return result;
}

constexpr auto kMax = [](int64_t a, int64_t b) { return a > b ? a : b; };
constexpr auto kMin = [](int64_t a, int64_t b) { return a < b ? a : b; };
constexpr auto kSum = [](int64_t a, int64_t b) { return format::plus(a, b); };

// Returns the value that a sort would put at `place`, among a few values. It tries one after another, counts how many
// are below it, and skips those that the earlier counts rule out.
NCCL_PROF_VECTORIZED int64_t select_by_counting(const int64_t* values, size_t n_values, size_t place) {
  int64_t lowest = INT64_MIN;
  int64_t highest = INT64_MAX;
  for (const int64_t* candidate = values;; ++candidate) {
    const int64_t value = *candidate;
    if (static_cast<uint64_t>(format::minus(value, lowest)) > static_cast<uint64_t>(format::minus(highest, lowest))) {
      continue;
    }
    size_t n_below = 0;
    size_t n_above = 0;
    for (size_t i = 0; i < n_values; ++i) {
      n_below += values[i] < value ? 1 : 0;
      n_above += values[i] > value ? 1 : 0;
    }
    const bool is_too_high = place < n_below;
    const bool is_too_low = place >= n_values - n_above;
    if (is_too_high == is_too_low) {
      return value;
    }
    highest = is_too_high ? format::minus(value, 1) : highest;
    lowest = is_too_low ? format::plus(value, 1) : lowest;
  }
}

// Returns the value that a sort would put at `place`. It overwrites both ranges.
//
// This is a quickselect whose passes have no branches. On noisy times those of std::nth_element are mispredicted.
int64_t select(int64_t* values, int64_t* spare, size_t n_values, size_t place) {
  constexpr int kMaxPasses = 64;  // Only values that were arranged to defeat the pivots need more.
  constexpr size_t kMaxCounted = 128;
  for (int pass = 0; pass < kMaxPasses; ++pass) {
    if (n_values <= kMaxCounted) {
      return select_by_counting(values, n_values, place);
    }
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
  Column codes(n_rows, 0);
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
  // Each group gets an eighth more room than it needs. Groups of 64 or 128 ranks would otherwise all begin in the
  // same few sets of the processor's cache.
  const auto room_for = [](int64_t count) { return static_cast<size_t>(count + (count / 8)); };
  std::transform_exclusive_scan(counts.begin(), counts.end(), next.begin(), size_t{0}, std::plus<>(), room_for);
  Column by_group(room_for(static_cast<int64_t>(groups.n_rows)));
  for (size_t row = 0; row < groups.n_rows; ++row) {
    by_group[next[groups[row]]++] = values[row];
  }
  Column medians(counts.size(), 0);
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
  Column result(n_rows);
  int64_t largest = INT64_MIN;
  for (size_t row = 0; row < n_rows; ++row) {
    largest = row > 0 && within[row] == within[row - 1] ? std::max(largest, values[row]) : values[row];
    result[row] = largest;
  }
  return result;
}

Column ordinals(const Grouping& groups, const int64_t* within) {
  Column result(groups.n_rows);
  std::vector<size_t> latest_row(count_groups(groups), SIZE_MAX);
  for (size_t row = 0; row < groups.n_rows; ++row) {
    const size_t earlier = std::exchange(latest_row[groups[row]], row);
    const bool counts = earlier != SIZE_MAX && (within == nullptr || within[earlier] == within[row]);
    result[row] = counts ? result[earlier] + 1 : 0;
  }
  return result;
}

}  // namespace ncclprof::reader
