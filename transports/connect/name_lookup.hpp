// A name look-up on a thread of its own. The name service may take minutes, so nothing ever joins that thread.
#pragma once

#include <weft/result.hpp>

#include <fcntl.h>

#include <memory>
#include <mutex>

#include "engine/support/system.hpp"
#include "transports/net/address.hpp"

namespace weft::detail {

class NameLookup {
 public:
  static std::shared_ptr<NameLookup> start(const HostPort& name) {
    auto look_up = std::make_shared<NameLookup>();
    start_thread("weft-resolve", [look_up, name] {
      Result<std::vector<Address>> found = attempt([&] { return resolve(name); });
      const std::scoped_lock lock{look_up->mutex_};
      look_up->found_ = std::move(found);
      ring_event_fd(look_up->ready_.get());
    }).detach();
    return look_up;
  }

  /// Readable once the answer is there.
  [[nodiscard]] Fd ready_fd() const {
    Fd copy{::fcntl(ready_.get(), F_DUPFD_CLOEXEC, 0)};
    if (!copy) throw_system_error("wait for a name look-up");
    return copy;
  }
  /// Throws if the look-up has failed.
  std::vector<Address> take() {
    const std::scoped_lock lock{mutex_};
    return std::move(found_).value();
  }

 private:
  Fd ready_ = make_event_fd();
  std::mutex mutex_;
  Result<std::vector<Address>> found_{std::vector<Address>{}};
};

}  // namespace weft::detail
