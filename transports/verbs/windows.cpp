// Binding and invalidating memory windows.
#include "transports/verbs/windows.hpp"

namespace weft::detail::verbs {
namespace {

/// Half of the completion queue. The rest is for requests that have been given up.
constexpr std::size_t most_busy_gates = 32;

void let_others_run(std::unique_lock<std::mutex>& lock) noexcept {
  lock.unlock();
  std::this_thread::yield();
  lock.lock();
}

}  // namespace

WindowPool::WindowPool(ibv_pd* domain, const ibv_device_attr& limits)
    : domain_(domain),
      completions_(own(ibv_create_cq(domain->context, 2 * most_busy_gates, nullptr, nullptr, 0), domain->context,
                       "make a completion queue")),
      // Some drivers claim windows that their provider does not offer.
      has_windows_(limits.max_mw > 0 && Owned<ibv_mw>{ibv_alloc_mw(domain, IBV_MW_TYPE_2)}) {
  busy_.reserve(most_busy_gates);
}

void WindowPool::close(KeyWindows& windows) noexcept {
  std::unique_lock lock{mutex_};
  while (!windows.empty()) {
    if (!windows.front().try_close(lock)) let_others_run(lock);
  }
}

void WindowPool::collect() noexcept {
  ibv_wc completion{};
  if (ibv_poll_cq(completions_.get(), 1, &completion) != 1) return;
  const std::scoped_lock lock{mutex_};
  for (Gate* gate : busy_) {
    if (gate->request_ == completion.wr_id) gate->status_ = completion.status;
  }
}

Window::~Window() {
  std::unique_lock lock{pool_.mutex_};
  while (!try_close(lock)) let_others_run(lock);
  if (window_) static_cast<void>(attempt([&] { pool_.spare_.push_back(std::move(window_)); }));
}

bool Window::try_close(std::unique_lock<std::mutex>& lock) noexcept {
  if (gate_ != nullptr) {
    if (!gate_->can_run()) return false;
    ibv_send_wr request{};
    request.opcode = IBV_WR_LOCAL_INV;
    request.invalidate_rkey = range.key;
    // Destroying a window closes it too, but takes a system call.
    if (gate_->run(lock, request) != Gate::Outcome::done) window_.reset();
    gate_ = nullptr;
  }
  Link<Gate>::unlink();
  Link<KeyExport>::unlink();
  return true;
}

Gate::Gate(WindowPool& pool, void* context, ibv_cq* arrivals, unsigned receives) : pool_(pool) {
  ibv_qp_init_attr attributes{};
  attributes.qp_context = context;
  attributes.send_cq = pool.completions_.get();
  attributes.recv_cq = arrivals;
  attributes.cap = {2, receives, 1, 1, 0};
  pair_ = create_qp(pool.domain_, attributes);
}

Gate::~Gate() {
  std::unique_lock lock{pool_.mutex_};
  while (request_ != 0) let_others_run(lock);
  while (Window* window = pop_front(windows_)) {
    window->window_.reset();
    window->gate_ = nullptr;
  }
}

bool Gate::can_run() const noexcept { return request_ == 0 && pool_.busy_.size() < most_busy_gates; }

Gate::Outcome Gate::open(Window& window, const ibv_mw_bind_info& memory, KeyWindows& of_key) {
  std::unique_lock lock{pool_.mutex_};
  if (pool_.refuses_binds_) return Outcome::refused;
  Owned<ibv_mw> spare;
  if (pool_.spare_.empty()) {
    lock.unlock();
    spare.reset(ibv_alloc_mw(pool_.domain_, IBV_MW_TYPE_2));
    if (!spare) return Outcome::refused;
    lock.lock();
  } else {
    spare = std::move(pool_.spare_.back());
    pool_.spare_.pop_back();
  }
  ibv_send_wr request{};
  request.opcode = IBV_WR_BIND_MW;
  request.bind_mw = {spare.get(), ibv_inc_rkey(spare->rkey), memory};
  while (!can_run()) let_others_run(lock);
  if (const Outcome outcome = run(lock, request); outcome != Outcome::done) return outcome;
  window.range.key = spare->rkey = request.bind_mw.rkey;
  window.window_ = std::move(spare);
  window.gate_ = this;
  windows_.push_back(window);
  of_key.push_back(window);
  return Outcome::done;
}

Gate::Outcome Gate::run(std::unique_lock<std::mutex>& lock, ibv_send_wr request) noexcept {
  request.wr_id = request_ = ++pool_.requests_;
  request.send_flags = IBV_SEND_SIGNALED;
  status_ = -1;
  pool_.busy_.push_back(this);
  lock.unlock();
  ibv_send_wr* refused = nullptr;
  const bool is_posted = ibv_post_send(pair_.get(), &request, &refused) == 0;
  const auto has_ended = [&] {
    pool_.collect();
    return status_ >= 0;
  };
  if (is_posted && !await_card(has_ended)) stop_qp(pair_.get());
  lock.lock();
  std::erase(pool_.busy_, this);
  request_ = 0;
  if (!is_posted) return Outcome::refused;
  if (status_ == IBV_WC_SUCCESS) return Outcome::done;
  // Each further try would cost a path.
  pool_.refuses_binds_ |= request.opcode == IBV_WR_BIND_MW && status_ >= 0 && status_ != IBV_WC_WR_FLUSH_ERR;
  return Outcome::failed;
}

}  // namespace weft::detail::verbs
