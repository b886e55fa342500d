// The far end of a real tcp or shm lane, played by hand, so that it can send what Weft never would.
#pragma once

#include <weft/weft.hpp>

#include <deque>

#include "actors/wire/frames.hpp"
#include "transports/api/environment.hpp"
#include "transports/shm/link.hpp"
#include "transports/shm/ring.hpp"
#include "transports/tcp/record.hpp"

namespace weft::test {

using Wire = std::vector<std::byte>;

inline Wire filler(std::size_t size, char letter = 'x') { return Wire(size, static_cast<std::byte>(letter)); }
inline void extend(Wire& whole, const Wire& part) { whole.insert(whole.end(), part.begin(), part.end()); }
template <class Part>
void extend(Wire& whole, const Part& part) {
  whole.resize(whole.size() + sizeof part);
  std::memcpy(&whole[whole.size() - sizeof part], &part, sizeof part);
}
/// Structures and other `Wire`s, back to back.
template <class... Parts>
Wire wire(const Parts&... parts) {
  Wire whole;
  (extend(whole, parts), ...);
  return whole;
}

/// It joins an inline worker, and drives that whenever it has to wait. Destroying it hangs up.
class MockPeer : detail::Immovable {
 public:
  static constexpr const char* name = "mock:1";

  virtual ~MockPeer() = default;

  virtual void send(detail::Bytes frame) = 0;
  /// Something for the lane itself: bytes on the socket, or the request for a remote copy.
  virtual void send_to_lane(detail::Bytes bytes) = 0;
  /// Takes in what the worker has sent. Until then, that fills the lane.
  virtual void listen() = 0;

  /// Drives the worker and listens until a frame of that kind has come, and drops those before it. Throws if none does.
  Wire await(detail::FrameKind kind);
  template <class Frame>
  Frame await() {
    Frame frame;
    std::memcpy(&frame, await(frame.kind).data(), sizeof frame);
    return frame;
  }
  [[nodiscard]] bool is_cut_off() const;

  Endpoint endpoint;  ///< The worker's.
  std::deque<Wire> frames;

 protected:
  explicit MockPeer(const Worker& worker) noexcept : worker_(worker) {}
  using Lanes = std::vector<std::unique_ptr<detail::Lane>>;
  /// `add_lanes` runs on the worker.
  void join(const Context& own, const std::function<void(Lanes&, const detail::Environment&)>& add_lanes);

  const Worker& worker_;
};

class TcpMock final : public MockPeer {
 public:
  TcpMock(const Worker& worker, const Context& own);
  void send(detail::Bytes frame) override;
  void send_to_lane(detail::Bytes bytes) override;
  void listen() override;
  /// As `await`, for a record that is no frame. Gives its head and all that follows.
  Wire await_record(detail::tcp::Record::Type type);

  std::deque<Wire> records;
  std::uint32_t frames_heard = 0;

 private:
  detail::Fd socket_;
  Wire unparsed_;
  std::uint32_t sent_ = 0;
};

class ShmMock final : public MockPeer {
 public:
  /// With `Gpus::shared`, which needs a driver, the connection has a cuda_ipc lane too.
  enum class Gpus : std::uint8_t { none, shared };
  ShmMock(const Worker& worker, const Context& own, Gpus gpus = Gpus::none);
  void send(detail::Bytes frame) override { write(frame, 0); }
  /// Marks the remote copy as posted first, if the bytes name one.
  void send_to_lane(detail::Bytes bytes) override;
  void listen() override;
  void send_letter(detail::Bytes letter, int descriptor = -1) { send_letter(*link, letter, descriptor); }
  void send_letter(const detail::local::PeerLink& over, detail::Bytes letter, int descriptor = -1);
  /// The slot's word for the size is ORed with `flags`.
  void write(detail::Bytes frame, std::uint32_t flags);
  void wake_worker();

  std::shared_ptr<detail::shm::RingLink> link;
  std::shared_ptr<detail::local::PeerLink> gpu_link;

 private:
  std::unique_ptr<detail::Lane> connect_gpus(const detail::Environment& environment, const Context& own);

  std::optional<detail::shm::RingWriter> writer_;
  std::optional<detail::shm::RingReader> reader_;
};

}  // namespace weft::test
