// Binding memory windows.
#include "transports/verbs/window_pool.hpp"

namespace weft::detail::verbs {
namespace {
/// A bind takes microseconds.
constexpr std::chrono::seconds longest_bind{1};
}  // namespace

void WindowPool::connect(PathRecord path) {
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

bool WindowPool::bind(ibv_mw* window, const ibv_mw_bind_info& range) noexcept {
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

Owned<ibv_mw> WindowPool::open(const PathRecord& path, const ibv_mw_bind_info& range) {
  const std::scoped_lock lock{mutex_};
  if (!pair_ && !attempt([&] { connect(path); })) return nullptr;
  if (spare_.empty()) spare_.emplace_back(ibv_alloc_mw(domain_, IBV_MW_TYPE_1));
  Owned<ibv_mw> window = std::move(spare_.back());
  spare_.pop_back();
  return window && bind(window.get(), range) ? std::move(window) : nullptr;
}

void WindowPool::close(Owned<ibv_mw>& window, ibv_mr* region) noexcept {
  const std::scoped_lock lock{mutex_};
  if (!bind(window.get(), {region, 0, 0, 0})) window.reset();
}

void WindowPool::recycle(Owned<ibv_mw> window) {
  const std::scoped_lock lock{mutex_};
  spare_.push_back(std::move(window));
}

}  // namespace weft::detail::verbs
