#include "counters/claims.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <mutex>
#include <set>

#include "counters/backend.h"

namespace ncclprof::counters {
namespace {

std::mutex lock;

// The set is never destroyed, since a claim may end while the process exits.
std::set<int>& claimed() {
  static auto* devices = new std::set<int>;
  return *devices;
}

}  // namespace

Claim::Claim(int device) : device_(device) {
  const std::scoped_lock hold(lock);
  const bool samples_pcs = claimed().count(kPcSampling) > 0;
  if (samples_pcs && device == kPcSampling) {
    throw Failure("another PC sampling service is active in this process. Stop it first.");
  }
  if (samples_pcs || (device == kPcSampling && !claimed().empty())) {
    throw Failure("PC sampling and counters cannot be collected at once. Stop the one that is running.");
  }
  if (!claimed().insert(device).second) {
    throw Failure("GPU " + std::to_string(device) + "'s counters are already being collected in this process.");
  }
}

Claim::~Claim() {
  const std::scoped_lock hold(lock);
  claimed().erase(device_);
}

// Only one process can bind a name, so the bind alone is the lock, and nobody listens or connects. The zero byte at the
// start of `sun_path` makes the name abstract. If such sockets are not available, every process acts as if it had won.
HostClaim::HostClaim(const std::string& name) : socket_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::string unique = "nccl-prof-" + std::to_string(std::hash<std::string>()(name));
  const size_t length = offsetof(sockaddr_un, sun_path) + 1 + unique.copy(&address.sun_path[1], unique.size());
  is_won_ = socket_ < 0 || bind(socket_, reinterpret_cast<sockaddr*>(&address), static_cast<socklen_t>(length)) == 0 ||
            errno != EADDRINUSE;
}

HostClaim::~HostClaim() { close(socket_); }

}  // namespace ncclprof::counters
