// A card's memory windows. Opening or closing one costs no system call and pins nothing, whatever its size.
//
// Binding is a work request. The pool has a queue pair of its own for that, connected to itself, so that any thread
// can close a window and know it closed, with no worker's help.
#pragma once

#include <mutex>

#include "transports/verbs/objects.hpp"

namespace weft::detail::verbs {

class WindowPool : Immovable {
 public:
  /// The most that ConnectX cards take. No attribute of a device gives it.
  static constexpr std::uint64_t max_window = std::uint64_t{1} << 31U;

  explicit WindowPool(ibv_pd* domain) noexcept : domain_(domain) {}

  /// Binds a window to `range`, or returns null if the card refuses. `path` may start at any port that is up.
  Owned<ibv_mw> open(const PathRecord& path, const ibv_mw_bind_info& range) {
    const std::scoped_lock lock{mutex_};
    if (!pair_ && !attempt([&] { connect(path); })) return nullptr;
    if (spare_.empty()) spare_.emplace_back(ibv_alloc_mw(domain_, IBV_MW_TYPE_1));
    Owned<ibv_mw> window = std::move(spare_.back());
    spare_.pop_back();
    return window && bind(window.get(), range) ? std::move(window) : nullptr;
  }

  /// Invalidates the window's rkey. If the card refuses, the window is destroyed instead.
  void close(Owned<ibv_mw>& window, ibv_mr* region) noexcept {
    const std::scoped_lock lock{mutex_};
    if (!bind(window.get(), {region, 0, 0, 0})) window.reset();
  }

  /// Takes a closed window back. A window's rkeys repeat after 128 uses, so no peer may still have its last one cached.
  void recycle(Owned<ibv_mw> window) {
    const std::scoped_lock lock{mutex_};
    spare_.push_back(std::move(window));
  }

 private:
  /// A bind takes microseconds.
  static constexpr std::chrono::seconds longest_bind{1};

  void connect(PathRecord path) {
    ibv_context* device = domain_->context;
    completions_ = own(ibv_create_cq(device, 4, nullptr, nullptr, 0), device, "make a completion queue");
    ibv_qp_init_attr attributes{};
    attributes.send_cq = attributes.recv_cq = completions_.get();
    attributes.cap = {4, 1, 1, 1, 0};
    Owned<ibv_qp> pair = create_qp(domain_, attributes);
    path.remote = path.local;
    const QpAddress itself{.number = pair->qp_num, .max_reads = 1};
    connect_qp(pair.get(), path, itself, itself, 0);
    pair_ = std::move(pair);
  }

  bool bind(ibv_mw* window, const ibv_mw_bind_info& range) noexcept {
    if (!pair_) return false;
    ibv_mw_bind request{0, IBV_SEND_SIGNALED, range};
    if (ibv_bind_mw(pair_.get(), window, &request) != 0) return false;
    ibv_wc completion{};
    int count = 0;
    for (const Clock::time_point limit = time_after(longest_bind); count == 0 && Clock::now() < limit;)
      count = ibv_poll_cq(completions_.get(), 1, &completion);
    if (count == 1 && completion.status == IBV_WC_SUCCESS) return true;
    pair_.reset();
    return false;
  }

  ibv_pd* domain_;
  std::mutex mutex_;
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> pair_;
  std::vector<Owned<ibv_mw>> spare_;
};

}  // namespace weft::detail::verbs
