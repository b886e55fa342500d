// The owner's end of a cuda_ipc lane: it hands allocations to the peer. The driver's part runs on the exporting thread.
#pragma once

#include <deque>

#include "device/ipc/export_table.hpp"
#include "device/ipc/ipc_message.hpp"
#include "engine/runtime/event_loop.hpp"

namespace weft::detail::cuda {

class Exporter : Immovable {
 public:
  /// `open_table` gives the table of a monitor that runs, or throws.
  Exporter(Domain& domain, const local::PeerLink& link, Watch& watch,
           std::function<std::shared_ptr<ExportTable>()> open_table);

  void on_request(IpcMessage message);
  /// Any message of this end, in order.
  void send(const IpcMessage& message, Fd descriptor = {});
  /// When the socket may have room again, or a task of a driver thread has ended.
  void flush();
  /// Whether it waits for the exporting thread.
  [[nodiscard]] bool is_busy() const noexcept { return batch_ != nullptr; }
  /// A peer asks once for each allocation, so only one that never reads gets it this far.
  [[nodiscard]] bool is_ignored() const noexcept { return outgoing_.size() + requests_.size() >= 65'536; }
  void close() noexcept;

 private:
  struct Outgoing {
    IpcMessage message;
    Fd descriptor;
    Ref<RegionState> region;  // If set, its memory file goes along.
  };
  /// A request that has been granted. Its message describes the next piece.
  struct Request {
    IpcMessage message;
    GpuAllocation allocation;
  };
  class Batch;

  [[nodiscard]] bool may_give(const Exposure& memory, bool wants_file) const noexcept;
  /// False if the socket is full.
  bool send_outgoing();
  void start_batch();

  Domain& domain_;
  const local::PeerLink& link_;
  Watch& watch_;
  std::function<std::shared_ptr<ExportTable>()> open_table_;
  std::shared_ptr<ExportTable> table_;
  std::deque<Request> requests_;
  std::shared_ptr<Batch> batch_;
  std::deque<Outgoing> outgoing_;
};

}  // namespace weft::detail::cuda
