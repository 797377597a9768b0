// One stream's files: appending, the disk cap, and the reserve for a full disk.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

namespace ncclprof::plugin {

class Parts {
 public:
  Parts(std::string dir, const std::string& stem, uint64_t cap_bytes);

  // Returns 0 or an errno. A failure leaves nothing behind.
  int append(std::string_view bytes);
  void overwrite_reserve(std::string bytes);

  // A part may end only between segments.
  void before_segment(uint64_t expected_bytes);
  void grow_reserve(size_t bytes);
  void remove_reserve();
  // Makes what was written visible to other hosts. Returns 0 or an errno.
  int sync();
  void close_file();

  [[nodiscard]] uint64_t part_bytes() const;
  [[nodiscard]] int64_t evicted() const { return first_; }
  [[nodiscard]] const std::string& dir() const { return dir_; }

 private:
  [[nodiscard]] std::string path_of(int64_t part) const;
  [[nodiscard]] std::string reserve_path() const;
  [[nodiscard]] bool still_ours() const;
  int open_file();
  void make_room(uint64_t bytes);

  std::string dir_;
  std::string prefix_;
  uint64_t cap_bytes_;
  int64_t first_ = 0;
  std::deque<uint64_t> sizes_{0};
  uint64_t total_bytes_ = 0;
  size_t reserve_bytes_ = 0;
  int fd_ = -1;
  dev_t device_ = 0;
  ino_t inode_ = 0;
};

}  // namespace ncclprof::plugin
