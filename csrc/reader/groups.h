// The loops behind nccl_prof/reader/groups.py, which computes statistics of rows by group.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

#include "reader/buffer.h"

namespace ncclprof::reader {

using Column = Buffer<int64_t>;

// The results for an empty group.
constexpr int64_t kLowest = -(int64_t{uint64_t{1} << 62U});
constexpr int64_t kHighest = int64_t{uint64_t{1} << 62U};

// Says which group each row is in. Groups are numbered from 0, and a negative number throws std::invalid_argument.
struct Grouping {
  [[nodiscard]] size_t operator[](size_t row) const { return static_cast<size_t>(group[row]); }

  const int64_t* group;
  size_t n_rows;
  size_t min_groups;  // A result has at least this many values.
};

using KeyColumn = std::variant<const int64_t*, const int32_t*, const uint8_t*>;

// Numbers the distinct combinations of the keys from 0, in their sorted order.
Column factorize(const std::vector<KeyColumn>& keys, size_t n_rows);

// These two leave out values that are kUnknown.
Column group_max(const int64_t* values, const Grouping& groups);
Column group_min(const int64_t* values, const Grouping& groups);

Column group_sum(const int64_t* values, const Grouping& groups);
Column group_count(const Grouping& groups);
Column first_rows(const Grouping& groups);

// Of two middle values this takes the lower. An empty group gives 0.
Column lower_median(const int64_t* values, const Grouping& groups);

// Returns, for each row, the largest value so far in its run of equal values of `within`.
Column running_max(const int64_t* values, const int64_t* within, size_t n_rows);

// Returns, for each row, how many earlier rows are in its group. If `within` is given, only the rows with the same
// value of it count, and those must be next to each other.
Column ordinals(const Grouping& groups, const int64_t* within);

}  // namespace ncclprof::reader
