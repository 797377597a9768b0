// Sums the events of each network transfer (NCCL's ProxyOp) into a few records of the trace.
//
// A transfer has too many steps and requests to write each one. The writer keeps the open transfers here, and adds
// up the time that their steps spend in each wait state, and their requests to each endpoint.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <tuple>

#include "plugin/comm_log.h"
#include "plugin/records.h"

namespace ncclprof::plugin {

class Transfers {
 public:
  // Finds a context's log, or the process's own if there is none.
  using FindLog = std::function<CommLog&(uint32_t context)>;
  explicit Transfers(FindLog find_log) : find_log_(std::move(find_log)) {}

  // Each of these takes one record. `id` is the full number of the handle, from `unwrap`.
  void on_transfer(const DetailRecord& record, int64_t id, int64_t host_ns);
  void on_step(const DetailRecord& record, int64_t transfer_id, int64_t host_ns);
  void on_request(const DetailRecord& record, int64_t id, int64_t host_ns);
  // Writes the open transfers that were never written. With `changed_too`, it also writes those that have changed.
  void write_open(bool changed_too);

 private:
  // NCCL's wait states, in the order of the trace's columns.
  static constexpr std::array<uint8_t, 6> kWaits = {abi::kSendGpuWait, abi::kSendPeerWait,  abi::kSendWait,
                                                    abi::kRecvWait,    abi::kRecvFlushWait, abi::kRecvGpuWait};
  struct Step {
    uint8_t state = 0;  // 0 when the slot is free.
    uint8_t number = 0;
    int64_t since_ns = 0;
  };
  struct RequestSums {
    int64_t requests = 0;
    int64_t bytes = 0;
    int64_t busy_ns = 0;
  };
  // The kind of network, the device, the queue pair or socket, and the opcode.
  using Endpoint = std::tuple<int, int, int, int>;
  struct Transfer {
    DetailRecord start{};
    int64_t op = 0;
    int64_t start_ns = 0;
    int64_t bytes = -1;                // It is -1 until NCCL reports a size.
    uint64_t first_mark = UINT64_MAX;  // Up to ABI v3: the lowest running total of bytes that NCCL has reported.
    int64_t steps_done = 0;
    bool timed_steps = false;  // Some step has reported a state, so `wait_ns` was measured.
    bool written = false;
    bool changed = false;
    std::array<int64_t, kWaits.size()> wait_ns{};
    std::array<Step, 16> steps{};  // NCCL keeps at most 8 in flight.
    std::map<Endpoint, RequestSums> requests;
  };
  struct Request {
    int64_t transfer;
    Endpoint endpoint;
    int64_t bytes;
    int64_t start_ns;
  };

  // Returns an open transfer and marks it as changed. If there is none, it counts `child` as unmatched.
  Transfer* find(int64_t id, Handle child);
  // Encodes a transfer. `end_ns` is 0 if it is still open.
  void write(int64_t id, Transfer& transfer, int64_t end_ns);

  FindLog find_log_;
  std::map<int64_t, Transfer> open_;
  std::map<int64_t, Request> open_requests_;
};

}  // namespace ncclprof::plugin
