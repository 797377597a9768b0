#include "plugin/parts.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <tuple>
#include <utility>

#include "format/blocks.h"

namespace ncclprof::plugin {
namespace {

// Eviction takes a part at a time, so this much less than the cap may remain.
constexpr uint64_t kPartsPerCap = 16;
constexpr size_t kPageBytes = 4096;
constexpr int kCreate = O_WRONLY | O_CREAT | O_CLOEXEC;

void make_folders(const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    mkdir(path.substr(0, end).c_str(), 0777);  // `open` reports what matters.
  }
}

int write_at(int fd, std::string_view bytes, uint64_t offset) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pwrite(fd, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (count <= 0 && errno != EINTR) {
      return count < 0 ? errno : EIO;
    }
    done += static_cast<size_t>(std::max<ssize_t>(count, 0));
  }
  return 0;
}

int write_file_at(const std::string& path, std::string_view bytes, uint64_t offset) {
  const int fd = open(path.c_str(), kCreate, 0666);
  if (fd < 0) {
    return errno;
  }
  const int error = write_at(fd, bytes, offset);
  close(fd);
  return error;
}

}  // namespace

Parts::Parts(std::string dir, const std::string& stem, uint64_t cap_bytes)
    : dir_(std::move(dir)), prefix_(dir_ + "/" + stem + "."), cap_bytes_(cap_bytes) {}

uint64_t Parts::part_bytes() const { return cap_bytes_ / kPartsPerCap; }

std::string Parts::path_of(int64_t part) const {
  const std::string digits = std::to_string(part);
  return prefix_ + std::string(6 - std::min<size_t>(digits.size(), 6), '0') + digits + std::string(format::kSuffix);
}

std::string Parts::reserve_path() const { return prefix_ + "reserve" + std::string(format::kSuffix); }

// A job may close every descriptor, and the number may then be one of its own files.
bool Parts::still_ours() const {
  struct stat status{};
  return fd_ >= 0 && fstat(fd_, &status) == 0 && status.st_dev == device_ && status.st_ino == inode_;
}

int Parts::open_file() {
  const std::string path = path_of(first_ + static_cast<int64_t>(sizes_.size()) - 1);
  fd_ = open(path.c_str(), kCreate, 0666);
  if (fd_ < 0 && errno == ENOENT) {
    make_folders(dir_);
    fd_ = open(path.c_str(), kCreate, 0666);
  }
  struct stat status{};
  if (fd_ < 0 || fstat(fd_, &status) != 0) {
    return errno;
  }
  device_ = status.st_dev;
  inode_ = status.st_ino;
  return 0;
}

void Parts::close_file() {
  if (still_ours()) {
    close(fd_);
  }
  fd_ = -1;
}

void Parts::make_room(uint64_t bytes) {
  while (sizes_.size() > 1 && total_bytes_ + reserve_bytes_ + bytes > cap_bytes_) {
    unlink(path_of(first_++).c_str());
    total_bytes_ -= sizes_.front();
    sizes_.pop_front();
  }
}

void Parts::before_segment(uint64_t expected_bytes) {
  if (sizes_.back() >= part_bytes()) {
    close_file();
    sizes_.push_back(0);
  }
  make_room(expected_bytes);
}

int Parts::append(std::string_view bytes) {
  make_room(bytes.size());
  if (const int error = still_ours() ? 0 : open_file(); error != 0) {
    return error;
  }
  if (const int error = write_at(fd_, bytes, sizes_.back()); error != 0) {
    // If this fails too, the next append overwrites the piece, or readers skip it.
    std::ignore = ftruncate(fd_, static_cast<off_t>(sizes_.back()));
    return error;
  }
  sizes_.back() += bytes.size();
  total_bytes_ += bytes.size();
  return 0;
}

void Parts::grow_reserve(size_t bytes) {
  bytes = ((bytes / kPageBytes) + 1) * kPageBytes;
  if (bytes > reserve_bytes_ &&
      write_file_at(reserve_path(), std::string(bytes - reserve_bytes_, '\0'), reserve_bytes_) == 0) {
    reserve_bytes_ = bytes;
  }
}

void Parts::overwrite_reserve(std::string bytes) {
  bytes.resize(std::max(bytes.size(), reserve_bytes_));
  write_file_at(reserve_path(), bytes, 0);
}

void Parts::remove_reserve() {
  unlink(reserve_path().c_str());
  reserve_bytes_ = 0;
}

int Parts::sync() {
  // EINVAL only means that this file system has no such thing.
  return !still_ours() || fdatasync(fd_) == 0 || errno == EINVAL ? 0 : errno;
}

}  // namespace ncclprof::plugin
