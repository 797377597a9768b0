// Locks that keep two samplers from using a GPU's counters at once. Each claim lasts as long as its object.
#pragma once

#include <string>

namespace ncclprof::counters {

// A claim within this process, which may have one sampler for each device, or else one PC sampling service. The
// constructor throws Failure if the claim is refused.
class Claim {
 public:
  // Pass this in place of a device to claim the sampling of program counters (PCs).
  static constexpr int kPcSampling = -1;

  explicit Claim(int device);
  ~Claim();
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

 private:
  int device_;
};

// A claim among the processes of a host. It binds an abstract Unix socket, so even a killed process leaves nothing
// behind.
class HostClaim {
 public:
  explicit HostClaim(const std::string& name);
  ~HostClaim();
  HostClaim(const HostClaim&) = delete;
  HostClaim& operator=(const HostClaim&) = delete;

  // Returns whether this process got the claim. Losing is no error: all but one of the ranks that share a GPU lose.
  [[nodiscard]] bool is_won() const { return is_won_; }

 private:
  int socket_;
  bool is_won_ = true;
};

}  // namespace ncclprof::counters
