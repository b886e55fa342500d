// The owner's end of a cuda_ipc lane: it hands allocations to the peer, and says when they have been freed.
#pragma once

#include <deque>
#include <map>

#include "device/ipc/letter.hpp"
#include "transports/environment.hpp"

namespace weft::detail::cuda {

class Exporter : Immovable {
 public:
  Exporter(const Environment& environment, int socket, Watch& watch);

  void on_request(const Letter& request);
  /// Any letter of this end, in order.
  void send(const Letter& letter);
  /// When the socket may have room again.
  void flush();
  /// A peer asks once for each allocation, so only one that never reads gets it this far.
  [[nodiscard]] bool is_ignored() const noexcept { return backlog_.size() >= 65'536; }
  void close() noexcept;

 private:
  /// A piece's descriptor is made only when it can be sent: a large range has thousands.
  struct Waiting {
    Letter letter;
    GpuAllocation allocation;
  };
  void sweep();

  EventLoop& loop_;
  KeyTable& keys_;
  int socket_;
  Watch& watch_;
  std::deque<Waiting> backlog_;
  std::map<std::uint64_t, GpuAllocation> exported_;
  Timer sweep_{Callback::to<&Exporter::sweep>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::cuda
