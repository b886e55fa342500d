// A worker is frozen by a function that blocks on its thread.
#include "support/freeze.hpp"

namespace weft::test {

Freeze::Freeze(const Worker& worker) : worker_(worker) {
  const std::future<void> frozen = frozen_.get_future();
  holder_ = std::thread{[this, thawed = thawed_.get_future()] {
    // Takes an inline worker from the test's thread, whose waits would otherwise drive it.
    worker_.progress();
    Future<void> held = worker_.run([&] {
      frozen_.set_value();
      thawed.wait();
    });
    held.get();
  }};
  frozen.wait();
}

void Freeze::thaw() {
  if (!holder_.joinable()) return;
  thawed_.set_value();
  holder_.join();
  worker_.progress();
}

}  // namespace weft::test
