// A cuda_ipc lane's own thread. It answers the peer's checks, looks for freed memory, and takes the peer's requests to
// unmap. So none of that waits for a worker, which may be busy, or inline and not driven.
#pragma once

#include "device/ipc/export_table.hpp"
#include "device/ipc/importer.hpp"

namespace weft::detail::cuda {

class MappingMonitor : Immovable {
 public:
  /// After a check it spins for `spin`, because waking it takes as long as copying 64 MiB does. Throws.
  MappingMonitor(const local::PeerLink& link, ExportTable& exports, Importer& importer, std::chrono::nanoseconds spin);
  ~MappingMonitor();

 private:
  void run();
  bool serve();

  MonitorPage& page_;
  ExportTable& exports_;
  Importer& importer_;
  const std::chrono::nanoseconds spin_;
  const pid_t process_ = ::getpid();
  std::atomic<bool> is_stopping_{false};
  std::thread thread_;
};

}  // namespace weft::detail::cuda
