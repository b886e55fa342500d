// The server hands over its port, or 0 if it never listened.
#include "common/two_threads.hpp"

#include <weft/result.hpp>

#include <future>
#include <thread>

namespace weft::apps {

void run_two_threads(const std::function<void(const Announce&)>& server,
                     const std::function<void(std::uint16_t port)>& client) {
  std::promise<std::uint16_t> announced;
  std::future<std::uint16_t> listening = announced.get_future();
  Error at_server;
  Error at_client;
  {
    const std::jthread second{[&] {
      bool has_announced = false;
      const Announce announce = [&](std::uint16_t port) {
        if (!std::exchange(has_announced, true)) announced.set_value(port);
      };
      at_server = attempt([&] { server(announce); }).failure();
      announce(0);
    }};
    if (const std::uint16_t port = listening.get(); port != 0) at_client = attempt([&] { client(port); }).failure();
  }
  // That the server went away is only the symptom.
  const bool is_symptom = at_client.code() == Errc::closed || at_client.code() == Errc::peer_lost;
  if (at_server && (!at_client || is_symptom)) at_server.raise();
  if (at_client) at_client.raise();
}

}  // namespace weft::apps
