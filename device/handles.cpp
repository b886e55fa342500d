// The public DeviceList and DeviceCounters.
#include "device/api/backend.hpp"
#include "engine/support/text.hpp"

namespace weft {

namespace {
using detail::make_error;
bool is_intact(const detail::GpuAllocation& allocation) noexcept { return detail::Gpus::get()->is_intact(allocation); }
}  // namespace

device::List DeviceList::handle() const noexcept {
  return core_ && std::ranges::all_of(core_->allocations, is_intact) ? core_->handle : device::List{};
}
int DeviceList::gpu() const noexcept { return core_ ? core_->gpu : -1; }
std::string DeviceList::explain() const { return core_ ? core_->explanation : "an empty device list\n"; }

Future<void> DeviceList::flush() const {
  return core_ ? core_->flush() : Future<void>{make_error(Errc::invalid_argument, "flush: the device list is empty")};
}

device::Counters DeviceCounters::handle() const noexcept {
  return core_ && is_intact(core_->allocation) ? core_->handle : device::Counters{};
}

void DeviceCounters::wait_on(CUstream_st* stream, std::size_t index, std::uint64_t target, device::Status* status,
                             std::chrono::nanoseconds limit) const {
  if (!core_) make_error(Errc::invalid_argument, "wait_on: the counters are empty").raise();
  if (index >= core_->handle.size())
    make_error(Errc::out_of_bounds, "wait_on: asks for counter ", index, " of ", core_->handle.size()).raise();
  if (!is_intact(core_->allocation))
    make_error(Errc::invalid_argument, "wait_on: the counters' memory has been freed").raise();
  core_->launch_wait(stream, static_cast<std::uint32_t>(index), target, status,
                     static_cast<std::uint64_t>(std::max(limit, limit.zero()).count()));
}

}  // namespace weft
