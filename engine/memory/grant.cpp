// Grants, and waiting until a revoked one is out of use.
#include <condition_variable>

#include "engine/memory/region_state.hpp"
#include "engine/text.hpp"

namespace weft {
namespace detail {
namespace {

using namespace std::chrono_literals;

/// Long enough for a running peer to finish the chunk that it is copying.
constexpr auto patience = 100us;

/// Waits on a thread of its own for a peer that is slow or stopped in mid-copy. That is rare, and needs no worker.
class Revocation final : public State<void> {
 public:
  static Future<void> start(std::shared_ptr<Domain> domain, const Handle& handle) {
    auto* revocation = new Revocation;
    Future<void> future{revocation};
    try {
      start_thread("weft-revoke", [=, owner = std::move(domain)] { revocation->watch(owner->keys, handle); }).detach();
    } catch (...) {
      revocation->fail(Error::from_current_exception());
    }
    return future;
  }

 private:
  void watch(KeyTable& keys, const Handle& handle) {
    std::unique_lock lock{mutex_};
    for (Clock::duration pause = patience; !keys.is_quiet(handle); pause = std::min<Clock::duration>(2 * pause, 5ms)) {
      if (Clock::now() >= give_up_at_) {
        const Errc reason = reason_;
        lock.unlock();
        return fail(make_error(reason,
                               "revoke: gave up waiting for a peer that is stopped in mid-copy. The grant is "
                               "revoked, but that copy may still land: do not reuse the memory yet."));
      }
      interrupted_.wait_for(lock, pause);
    }
    lock.unlock();
    succeed();
  }

  void interrupt(Errc reason, Clock::time_point when) override {
    const std::scoped_lock lock{mutex_};
    if (when >= give_up_at_) return;
    reason_ = reason;
    give_up_at_ = when;
    interrupted_.notify_one();
  }
  Executor* driver() noexcept override { return nullptr; }

  std::mutex mutex_;
  std::condition_variable interrupted_;
  Errc reason_ = Errc::cancelled;
  Clock::time_point give_up_at_ = Clock::time_point::max();
};

}  // namespace

GrantState::GrantState(RegionState& owner, std::size_t first, std::size_t length, Access rights)
    : region(&owner), offset(first), size(length), access(rights), handle(owner.expose(first, length, rights, true)) {
  region->add(*this);
}

GrantState::~GrantState() {
  region->domain().keys.withdraw(handle);
  region->remove(*this);
}

}  // namespace detail

using detail::GrantState;
using detail::make_error;

Grant Region::grant(std::size_t offset, std::size_t size, Access access) const {
  if (!state_) make_error(Errc::invalid_argument, "grant: the region is empty or was released").raise();
  detail::RegionState& region = *detail::RegionState::of(state_.get());
  if (!detail::fits(offset, size, region.size())) {
    make_error(Errc::out_of_bounds, "grant: asks for ", size, " bytes at offset ", offset, " of a ", region.size(),
               "-byte region")
        .raise();
  }
  if (!detail::allows(region.access(), access)) {
    make_error(Errc::access_denied, "grant: asks for ", detail::access_name(access), " to a region that was made with ",
               detail::access_name(region.access()))
        .raise();
  }
  Grant grant;
  grant.state_ = detail::Ref<detail::Counted>{new GrantState{region, offset, size, access}};
  return grant;
}

Grant Region::grant() const {
  return grant(0, size(), state_ ? detail::RegionState::of(state_.get())->access() : Access::none);
}

Key Grant::key() const {
  if (!state_) make_error(Errc::invalid_argument, "key: the grant is empty or was moved from").raise();
  const auto& grant = static_cast<const GrantState&>(*state_);
  return grant.region->key_for(grant.handle, grant.offset, grant.size, grant.access, true);
}

Future<void> Grant::revoke() {
  if (!state_) return Future<void>{make_error(Errc::invalid_argument, "revoke: the grant is empty or was moved from")};
  const auto& grant = static_cast<const GrantState&>(*state_);
  detail::Domain& domain = grant.region->domain();
  domain.keys.withdraw(grant.handle);
  for (const auto limit = detail::time_after(detail::patience); !domain.keys.is_quiet(grant.handle);) {
    if (detail::Clock::now() > limit) return detail::Revocation::start(domain.shared_from_this(), grant.handle);
    std::this_thread::yield();
  }
  return Future<void>{std::in_place};
}

}  // namespace weft
