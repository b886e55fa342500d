// A cuda_ipc lane's own thread. It answers the peer's checks, looks for freed memory, and takes the peer's requests to
// unmap. So none of that waits for a worker, which may be busy, or inline and not driven.
// Nothing in it waits for a kernel, or for another thread's call of the driver.
#pragma once

#include "device/ipc/export_table.hpp"
#include "device/ipc/importer.hpp"

namespace weft::detail::cuda {

class MappingMonitor : Immovable {
 public:
  /// After a check it spins for `spin`, because waking it takes as long as copying 64 MiB does. Throws.
  MappingMonitor(const local::PeerLink& link, ExportTable& exports, Importer& importer, std::chrono::nanoseconds spin)
      : page_(MonitorPage::mine(link)),
        exports_(exports),
        importer_(importer),
        spin_(spin),
        thread_(start_thread("weft-gpu-check", [this] { run(); })) {}

  ~MappingMonitor() {
    if (process_ != ::getpid()) {  // A forked child has no such thread.
      thread_.detach();
      return;
    }
    is_stopping_ = true;
    page_.wake_monitor();
    thread_.join();
  }

 private:
  /// Memory that is freed without a release stays in use for as long as the peer has it mapped.
  static constexpr std::chrono::milliseconds sweep_every{250};

  void run() {
    Clock::time_point next_sweep = time_after(sweep_every);
    Clock::time_point last_check;
    while (!is_stopping_) {
      page_.rounds.fetch_add(1, std::memory_order_relaxed);  // Relaxed: it publishes nothing.
      const bool has_checked = serve();
      const Clock::time_point now = Clock::now();
      if (has_checked) last_check = now;
      if (now >= next_sweep) {
        static_cast<void>(attempt([&] { exports_.sweep(), importer_.sweep(); }));
        next_sweep = time_after(sweep_every);
      } else if (has_checked || now - last_check < spin_) {
        std::this_thread::yield();
      } else {
        page_.is_sleeping = 1;
        if (serve()) {
          last_check = now;
        } else if (!is_stopping_) {
          page_.sleep(next_sweep - now);
        }
        if (page_.is_sleeping.exchange(0) == 0) last_check = Clock::now();  // The peer woke it, and checks may follow.
      }
    }
  }

  bool serve() {
    // Only a full heap makes these throw, and what was not done then is found again.
    static_cast<void>(attempt([&] { importer_.take_unmap_requests(); }));
    return exports_.answer_checks();
  }

  MonitorPage& page_;
  ExportTable& exports_;
  Importer& importer_;
  const std::chrono::nanoseconds spin_;
  const pid_t process_ = ::getpid();
  std::atomic<bool> is_stopping_{false};
  std::thread thread_;
};

}  // namespace weft::detail::cuda
