// Grants, and waiting until a revoked one is out of use.
#include <weft/detail/steady_condition.hpp>

#include "engine/memory/region_state.hpp"
#include "engine/support/text.hpp"

namespace weft {
namespace detail {
namespace {

using namespace std::chrono_literals;

/// Long enough for a running peer to finish the chunk that it is copying.
constexpr auto patience = 100us;

/// A withdrawn entry that a peer may still be copying through.
struct Withdrawn {
  std::shared_ptr<Domain> domain;
  Handle handle;
};

/// Forgets the entries that have gone quiet, and says whether all have.
bool are_quiet(std::vector<Withdrawn>& entries) {
  std::erase_if(entries, [](const Withdrawn& entry) { return entry.domain->keys.is_quiet(entry.handle); });
  return entries.empty();
}

/// Waits on a thread of its own for a peer that is slow or stopped in mid-copy. That is rare, and needs no worker.
class Revocation final : public State<void> {
 public:
  static Future<void> start(std::vector<Withdrawn> entries) {
    auto* revocation = new Revocation;
    Future<void> future{revocation};
    try {
      start_thread("weft-revoke", [revocation, busy = std::move(entries)] { revocation->watch(busy); }).detach();
    } catch (...) {
      revocation->fail(Error::from_current_exception());
    }
    return future;
  }

 private:
  void watch(std::vector<Withdrawn> entries) {
    std::unique_lock lock{mutex_};
    for (Clock::duration pause = patience; !are_quiet(entries); pause = std::min<Clock::duration>(2 * pause, 5ms)) {
      if (Clock::now() >= give_up_at_) {
        const Errc reason = reason_;
        lock.unlock();
        return fail(make_error(
            reason,
            "revoke: gave up waiting for a copy that a peer has begun. The grant is "
            "revoked, but that copy may still land: do not reuse the memory until another revoke succeeds."));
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
    interrupted_.notify_all();
  }
  Executor* driver() noexcept override { return nullptr; }

  std::mutex mutex_;
  SteadyCondition interrupted_;
  Errc reason_ = Errc::timed_out;
  Clock::time_point give_up_at_ = time_after(longest_gpu_copy);
};

}  // namespace

GrantState::GrantState(RegionState& owner, std::size_t first, std::size_t length, Access rights,
                       std::shared_ptr<const ByteRanges> open_bytes)
    : region(&owner),
      offset(first),
      size(length),
      access(rights),
      mask(std::move(open_bytes)),
      handle(owner.expose(first, length, rights, true, mask.get())) {
  region->add(*this);
}

Ref<GrantState> GrantState::make(RegionState& owner, std::size_t first, std::size_t length, Access rights,
                                 std::shared_ptr<const ByteRanges> mask) {
  if (!fits(first, length, owner.size())) {
    make_error(Errc::out_of_bounds, "grant: asks for ", length, " bytes at offset ", first, " of a ", owner.size(),
               "-byte region")
        .raise();
  }
  if (!allows(owner.access(), rights)) {
    make_error(Errc::access_denied, "grant: asks for ", access_name(rights), " to a region that was made with ",
               access_name(owner.access()))
        .raise();
  }
  Ref<GrantState> grant{new GrantState{owner, first, length, rights, std::move(mask)}};
  // Checked last: a release that comes after this finds the grant, and ends it.
  if (owner.is_released()) make_error(Errc::invalid_argument, "grant: the region was released").raise();
  return grant;
}

Future<void> revoke_grants(std::span<const Ref<GrantState>> grants) {
  for (const Ref<GrantState>& grant : grants) grant->region->domain().keys.withdraw(grant->handle);
  std::vector<Withdrawn> busy;
  for (const Ref<GrantState>& grant : grants) {
    Domain& domain = grant->region->domain();
    if (!domain.keys.is_quiet(grant->handle)) busy.push_back({domain.shared_from_this(), grant->handle});
  }
  for (const auto limit = time_after(patience); !are_quiet(busy); std::this_thread::yield()) {
    if (Clock::now() > limit) return Revocation::start(std::move(busy));
  }
  return Future<void>{std::in_place};
}

GrantState::~GrantState() {
  region->domain().keys.withdraw(handle);
  region->remove(*this);
}

}  // namespace detail

using detail::GrantState;
using detail::make_error;

Grant Region::grant(std::size_t offset, std::size_t size, Access access) const& {
  if (!state_) make_error(Errc::invalid_argument, "grant: the region is empty or was released").raise();
  Grant grant;
  grant.state_ = detail::Ref<detail::Counted>{
      GrantState::make(*detail::RegionState::of(state_.get()), offset, size, access).get()};
  return grant;
}

Grant Region::grant() const& {
  return grant(0, size(), state_ ? detail::RegionState::of(state_.get())->access() : Access::none);
}

Key Grant::key() const& {
  if (!state_) make_error(Errc::invalid_argument, "key: the grant is empty or was moved from").raise();
  return static_cast<const GrantState&>(*state_).key();
}

Future<void> Grant::revoke() {
  if (!state_) return Future<void>{make_error(Errc::invalid_argument, "revoke: the grant is empty or was moved from")};
  const detail::Ref<GrantState> grant{static_cast<GrantState*>(state_.get())};
  return detail::revoke_grants({&grant, 1});
}

}  // namespace weft
