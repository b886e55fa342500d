// A worker's handler for peers that go down.
#pragma once

#include <weft/endpoint.hpp>

#include <functional>
#include <memory>

namespace weft::detail {

class PeerDownHandler {
 public:
  using Handler = std::function<void(const Endpoint&, const Error&)>;

  /// An empty handler removes the present one.
  void set(Handler handler);
  /// Runs the handler. Call it only from the loop, where no protocol is half-way through a change.
  void tell(Peer& peer, const Error& cause) const;

 private:
  std::shared_ptr<const Handler> handler_;
};

}  // namespace weft::detail
