#include "plugin/system.h"

#include <cxxabi.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <mutex>
#include <new>
#include <string_view>
#include <tuple>
#include <vector>

#ifdef _LIBCPPABI_VERSION
// The portable wheel uses LLVM's C++ runtime, which has this function but leaves it out of <cxxabi.h>.
namespace __cxxabiv1 {
struct __cxa_eh_globals;
extern "C" __cxa_eh_globals* __cxa_get_globals();
}  // namespace __cxxabiv1
#endif

namespace ncclprof::plugin {
namespace {

// This has no destructor, because other threads may still use it while the process exits.
struct Warnings {
  std::mutex lock;
  std::array<char, 2048> text{};
  size_t length = 0;
} warnings;

// Keeps leak checkers from reporting the list that `add_to_environment` makes.
const void* volatile latest_environment = nullptr;

// Writing to a closed pipe, or past a limit on file size, raises a signal that would kill the job. This blocks those
// signals during the write, and discards the one that the write raised.
void write_to_stderr(std::string_view line) {
  sigset_t fatal;
  sigset_t before;
  sigemptyset(&fatal);
  sigaddset(&fatal, SIGPIPE);
  sigaddset(&fatal, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &fatal, &before);
  if (write(STDERR_FILENO, line.data(), line.size()) < 0 && (errno == EPIPE || errno == EFBIG)) {
    const timespec at_once{};
    sigtimedwait(&fatal, nullptr, &at_once);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

std::string first_line_of(const char* path) {
  std::array<char, 256> buffer{};
  const int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) {
    return {};
  }
  const ssize_t length = read(fd, buffer.data(), buffer.size() - 1);
  close(fd);
  return {buffer.data(), length > 0 ? std::strcspn(buffer.data(), "\n") : 0};
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): NCCL's init reads it too.
  return value != nullptr ? value : "";
}

void add_to_environment(const char* assignment) {
  const size_t name_length = std::strcspn(assignment, "=") + 1;
  // The new list is never freed, since it becomes the process's environment.
  auto* variables = new std::vector<char*>;
  char** before = __atomic_load_n(&environ, __ATOMIC_ACQUIRE);
  do {
    variables->assign(1, const_cast<char*>(assignment));
    for (char** entry = before; entry != nullptr && *entry != nullptr; ++entry) {
      if (std::strncmp(*entry, assignment, name_length) != 0) {
        variables->push_back(*entry);
      }
    }
    variables->push_back(nullptr);
  } while (
      !__atomic_compare_exchange_n(&environ, &before, variables->data(), false, __ATOMIC_RELEASE, __ATOMIC_ACQUIRE));
  latest_environment = variables;
}

std::string describe_errno(int error) {
  std::array<char, 128> buffer{};
  return strerror_r(error, buffer.data(), buffer.size());
}

uint64_t random_token() {
  constexpr unsigned kNonBlocking = 1;
  uint64_t token = 0;
  if (syscall(SYS_getrandom, &token, sizeof token, kNonBlocking) != sizeof token) {
    timespec time{};
    clock_gettime(CLOCK_REALTIME, &time);
    token =
        (static_cast<uint64_t>(getpid()) << 40U) ^ static_cast<uint64_t>((time.tv_sec * 1'000'000'000) + time.tv_nsec);
  }
  return token;
}

void* map_zeroed(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    throw std::bad_alloc();
  }
  return memory;
}

void prepare_for_exceptions() {
  const void* volatile kept = __cxxabiv1::__cxa_get_globals();
  std::ignore = kept;
}

void warn(const std::string& message) {
  write_to_stderr("nccl-prof: warning: " + message + "\n");
  const std::scoped_lock hold(warnings.lock);
  if (message.size() < warnings.text.size() - warnings.length) {
    warnings.length += message.copy(&warnings.text[warnings.length], message.size());
    warnings.text[warnings.length++] = '\n';
  }
}

void warn_without_memory(const char* what, const char* why) noexcept {
  std::array<char, 256> line{};
  std::ignore =
      std::snprintf(line.data(), line.size(), "nccl-prof: warning: %s: %.128s. The job goes on.\n", what, why);
  write_to_stderr(line.data());
}

std::string warnings_so_far() {
  const std::scoped_lock hold(warnings.lock);
  return {warnings.text.data(), warnings.length};
}

void forget_warnings() { new (&warnings) Warnings; }

}  // namespace ncclprof::plugin
