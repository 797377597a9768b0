// The files of one process's trace: its numbered parts, and a reserve file for when the disk is full.
//
// Data is appended to the newest part. To stay under the disk cap (NCCL_PROF_MAX_DISK), the oldest part is deleted
// ("evicted"). A part holds whole segments, which are pieces of the trace that can each be read alone. The reserve file
// holds space on the disk in advance, so that the counts of lost records can be written when nothing else can.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

#include "plugin/own_file.h"

namespace ncclprof::plugin {

class PartFiles {
 public:
  PartFiles(std::string dir, const std::string& stem, uint64_t cap_bytes);

  // Appends bytes to the newest part, and returns 0 or an errno. A failed append leaves nothing behind.
  int append(std::string_view bytes);
  // Writes the bytes at the start of the reserve file, and fills the rest of it with zeros.
  void overwrite_reserve(std::string bytes);

  // Starts a new part if the current one is full. Call it before each segment, since a part may end only there.
  void before_segment(uint64_t expected_bytes);
  // Extends the reserve file with zeros, so that it holds at least this many bytes.
  void grow_reserve(size_t bytes);
  void remove_reserve();
  // Makes what was written visible to other hosts. Returns 0 or an errno.
  int sync() { return parts_.back().file.sync(); }
  void close_file() { parts_.back().file.close(); }
  // Returns whether someone has deleted or moved the file that is being written. If so, the next
  // append goes to a new file, and must begin a segment.
  bool restart_if_deleted();

  // Returns the size at which a part is full.
  [[nodiscard]] uint64_t part_bytes() const;
  [[nodiscard]] int64_t evicted() const { return n_evicted_; }
  [[nodiscard]] const std::string& dir() const { return dir_; }

 private:
  struct Part {
    OwnFile file;
    uint64_t bytes = 0;
  };

  int create_part();
  int write_reserve(std::string_view bytes, uint64_t offset);
  // Evicts the oldest parts until this many more bytes fit under the cap. It never evicts the newest part.
  void make_room(uint64_t bytes);

  std::string dir_;
  std::string prefix_;
  uint64_t cap_bytes_;
  std::deque<Part> parts_{1};  // The last part is the one being written. Its first append creates its file.
  int64_t next_number_ = 0;
  int64_t n_evicted_ = 0;
  uint64_t total_bytes_ = 0;
  OwnFile reserve_;
  size_t reserve_bytes_ = 0;
};

}  // namespace ncclprof::plugin
