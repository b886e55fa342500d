// The allocations that one peer has been given, and may have mapped. Any thread may call, and none waits for a kernel.
#pragma once

#include <deque>
#include <mutex>
#include <unordered_map>

#include "device/ipc/monitor_page.hpp"

namespace weft::detail::cuda {

class ExportTable : Immovable {
 public:
  static std::shared_ptr<ExportTable> make(std::shared_ptr<local::PeerLink> link);
  explicit ExportTable(std::shared_ptr<local::PeerLink> link) noexcept : link_(std::move(link)) {}

  /// As in `Gpus`, for the tables of all peers.
  static void on_registered(std::uint64_t allocation);
  static void on_released(std::uint64_t allocation) noexcept;

  /// Before it is handed over. False if some of it has been freed. It looks at each of its physical allocations.
  bool add(const GpuAllocation& allocation);
  /// Answers the checks that the peer has asked for, and says whether there were any.
  bool answer_checks();
  /// Has the peer unmap what has been freed. It answers checks in between, since it may take milliseconds.
  void sweep();

 private:
  /// One physical allocation.
  struct Piece {
    std::uint64_t end;  // Its offset in the whole.
    std::uint64_t buffer;
  };
  struct Export {
    std::byte* base = nullptr;
    std::vector<Piece> pieces;
    std::optional<std::uint64_t> unmap_request;  // While a release waits for it.

    [[nodiscard]] std::uint64_t size() const noexcept { return pieces.back().end; }
    [[nodiscard]] bool is_intact(std::uint64_t offset, std::uint64_t length) const noexcept;
  };
  struct UnmapRequest {
    std::uint64_t allocation;
    bool is_freed;
  };

  /// The request's number, if the peer has that allocation.
  std::optional<std::uint64_t> begin_release(std::uint64_t allocation);
  void end_release(std::uint64_t allocation, std::uint64_t request, Clock::time_point limit);
  // These three need the lock.
  [[nodiscard]] bool forget_if_freed(std::uint64_t allocation, const Export& known);
  std::uint64_t ask_to_unmap(const UnmapRequest& request);
  void post_unmap_requests() noexcept;

  std::shared_ptr<local::PeerLink> link_;
  std::uint64_t checks_answered_ = 0;  // The monitor's alone.

  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Export> exports_;
  std::deque<UnmapRequest> unposted_;
  std::uint64_t unmaps_posted_ = 0;
  std::optional<std::uint64_t> overdue_;  // A request for which a release has waited in vain.
};

}  // namespace weft::detail::cuda
