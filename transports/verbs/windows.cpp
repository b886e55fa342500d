// Binding and invalidating memory windows.
#include "transports/verbs/windows.hpp"

namespace weft::detail::verbs {

WindowPool::WindowPool(ibv_pd* domain, const ibv_device_attr& limits)
    : domain_(domain),
      completions_(
          own(ibv_create_cq(domain->context, 64, nullptr, nullptr, 0), domain->context, "make a completion queue")),
      // Some drivers claim windows that their provider does not offer.
      has_windows_(limits.max_mw > 0 && Owned<ibv_mw>{ibv_alloc_mw(domain, IBV_MW_TYPE_2)}) {}

void WindowPool::close(KeyWindows& windows) noexcept {
  const std::scoped_lock lock{mutex_};
  while (!windows.empty()) windows.front().close();
}

Window::~Window() {
  const std::scoped_lock lock{pool_.mutex_};
  close();
  if (window_) static_cast<void>(attempt([&] { pool_.spare_.push_back(std::move(window_)); }));
}

void Window::close() noexcept {
  Link<Gate>::unlink();
  Link<KeyExport>::unlink();
  if (gate_ == nullptr) return;
  ibv_send_wr request{};
  request.opcode = IBV_WR_LOCAL_INV;
  request.invalidate_rkey = range.key;
  // Destroying a window closes it too, but takes a system call.
  if (std::exchange(gate_, nullptr)->run(request) != Gate::Outcome::done) window_.reset();
}

Gate::Gate(WindowPool& pool, void* context) : pool_(pool) {
  ibv_qp_init_attr attributes{};
  attributes.qp_context = context;
  attributes.send_cq = attributes.recv_cq = pool.completions_.get();
  attributes.cap = {2, 1, 1, 1, 0};
  pair_ = create_qp(pool.domain_, attributes);
}

Gate::~Gate() {
  const std::scoped_lock lock{pool_.mutex_};
  while (Window* window = pop_front(windows_)) {
    window->window_.reset();
    window->gate_ = nullptr;
  }
}

Gate::Outcome Gate::open(Window& window, const ibv_mw_bind_info& memory, KeyWindows& of_key) {
  const std::scoped_lock lock{pool_.mutex_};
  if (pool_.refuses_binds_) return Outcome::refused;
  if (pool_.spare_.empty()) pool_.spare_.emplace_back(ibv_alloc_mw(pool_.domain_, IBV_MW_TYPE_2));
  Owned<ibv_mw> spare = std::move(pool_.spare_.back());
  pool_.spare_.pop_back();
  if (!spare) return Outcome::refused;
  ibv_send_wr request{};
  request.opcode = IBV_WR_BIND_MW;
  request.bind_mw = {spare.get(), ibv_inc_rkey(spare->rkey), memory};
  if (const Outcome outcome = run(request); outcome != Outcome::done) return outcome;
  window.range.key = spare->rkey = request.bind_mw.rkey;
  window.window_ = std::move(spare);
  window.gate_ = this;
  windows_.push_back(window);
  of_key.push_back(window);
  return Outcome::done;
}

Gate::Outcome Gate::run(ibv_send_wr request) noexcept {
  constexpr std::chrono::seconds patience{1};  // It takes microseconds.
  request.wr_id = ++pool_.requests_;
  request.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  if (ibv_post_send(pair_.get(), &request, &refused) != 0) return Outcome::refused;
  for (const Clock::time_point limit = time_after(patience); Clock::now() < limit;) {
    ibv_wc completion{};
    if (ibv_poll_cq(pool_.completions_.get(), 1, &completion) != 1 || completion.wr_id != request.wr_id) continue;
    if (completion.status == IBV_WC_SUCCESS) return Outcome::done;
    // Each further try would cost a path.
    pool_.refuses_binds_ |= request.opcode == IBV_WR_BIND_MW && completion.status != IBV_WC_WR_FLUSH_ERR;
    return Outcome::failed;
  }
  stop_qp(pair_.get());
  return Outcome::failed;
}

}  // namespace weft::detail::verbs
