// The handshake on a new connection, in which two workers find the lanes between them.
//
//   connecting side                          listening side
//   Hello, with only the terms         ->                                 only with a secret: see net/proof.hpp.
//                                      <-    Challenge                    All that follows is then sealed.
//   Proof                              ->
//                                      <-    Proof
//   Hello                              ->
//                                      <-    Welcome
//   knocks on the Unix socket, ShmStep ->                                 only if shm may work
//                                      <-    admits it, ShmStep
//   knocks again, GpuStep              ->                                 only if cuda_ipc may work
//                                      <-    admits it, GpuStep
//   VerbsStep                          ->                                 only if shm does not, and verbs may
//                                      <-    VerbsOffer
//   dials the first rail's paths       ->                                 only if shm does not
//   Choice                             ->
//                                      <-    Ready
//   the verbs lane, if there is one, connects its first rail
#pragma once

#include <cstddef>
#include <memory>

#include "transports/api/environment.hpp"
#include "transports/connect/connection.hpp"
#include "transports/connect/rdma.hpp"
#include "transports/net/handshake_socket.hpp"
#include "transports/shm/shm_lane.hpp"
#include "transports/tcp/rails.hpp"

namespace weft::detail {

/// What each side says of itself. It cannot grow, since more follows it: new fields go at the end of a message.
struct Introduction {
  Versions versions;
  ContextId context{};
  WireText<40> host;  ///< Differs between machines, and is the same in all containers on one.
  std::uint64_t eager_credit = 0;
  std::uint64_t max_unexpected = 0;
  std::uint8_t allows_shm = 0;
  std::uint8_t allows_tcp = 0;
  std::uint8_t has_gpu_driver = 0;
  std::uint8_t allows_cuda_ipc = 0;
  std::uint8_t has_cards = 0;  ///< And allows verbs.
  std::array<std::uint8_t, 3> unused{};

  static Introduction of(const Environment& environment);
};

/// A worker's name, which unlike a `WireText` may be any UTF-8.
struct WireName {
  std::array<char, 256> characters{};

  static WireName of(std::string_view name);
  /// It is printable, whatever the peer sent.
  [[nodiscard]] std::string text() const;
};

struct Hello {
  static constexpr std::uint16_t type = 1;
  Introduction side;
  std::uint64_t features = 0;
  Nonce nonce{};  ///< Only in the one that opens a proof.
  WireName worker{};
};

struct Welcome {
  static constexpr std::uint16_t type = 2;
  Introduction side;
  ContextId token{};
  WireText<40> door;  ///< The Unix socket's name, or empty, with the reason in `no_door`.
  Reason no_door;
  tcp::RailOffer rails;
  std::uint64_t features = 0;
  WireName worker{};
};
static_assert(sizeof(Introduction) == 88 && offsetof(Welcome, features) == 2008, "released peers read these");

/// The features of a side with these settings.
std::uint64_t features_of(const Config& config) noexcept;

/// What lets further sockets into the endpoint that a handshake makes. With a secret, none of it crosses the network.
struct JoinKeys {
  JoinKeys(const Welcome& welcome, const std::optional<SessionKey>& session, const Config& config);

  local::LinkParameters link;
  std::optional<Digest> join_key;
};

struct ShmStep {
  static constexpr std::uint16_t type = 3;
  Reason failure;  ///< Empty while shm works.
  Reason no_pull;  ///< Empty if the sender may call process_vm_readv on the receiver.
};

/// The cuda_ipc lane has a link of its own, so it works beside either of the others.
struct GpuStep {
  static constexpr std::uint16_t type = 7;
  Reason failure;
};

struct Choice {
  static constexpr std::uint16_t type = 4;
  ShmStep shm;
  GpuStep gpu;
  VerbsStep verbs;
};

struct Ready {
  static constexpr std::uint16_t type = 5;
  std::uint64_t unused = 0;
};

/// May come in place of any message but the first.
struct Rejection {
  static constexpr std::uint16_t type = 6;
  std::uint64_t code = 0;
  Reason reason;
};

/// Throws the peer's reason if `message` is a `Rejection`.
void check_not_rejected(const WireMessage& message);
/// Tells the peer why the handshake ends, if it can still be told and has not ended it itself.
void reject(HandshakeSocket& conversation, const Error& cause) noexcept;

template <class Message>
Message take_answer(const HandshakeSocket& conversation) {
  check_not_rejected(conversation.message());
  return conversation.message().take<Message>();
}

/// The steps that are the same on both sides. Each throws if the two cannot go on.
class Negotiation {
 public:
  Negotiation(const Environment& environment, const Introduction& peer, Terms terms);

  /// Whether both sides allow shm and are on one host.
  [[nodiscard]] bool may_share_memory() const noexcept { return may_share_memory_; }
  /// This side's report, after it has set up `link` or failed to.
  ShmStep report(const Result<std::shared_ptr<shm::RingLink>>& link);
  void hear(const ShmStep& theirs);

  /// The same for cuda_ipc.
  [[nodiscard]] bool may_share_gpus() const noexcept { return may_share_gpus_; }
  GpuStep report_gpu(const Result<std::shared_ptr<shm::RingLink>>& link);
  void hear(const GpuStep& theirs);

  /// The same for verbs.
  [[nodiscard]] bool may_use_cards() const noexcept { return environment_.cards != nullptr && peer_.has_cards != 0; }
  VerbsOffer offer_ports() { return rdma_.emplace(environment_).offer(); }
  VerbsStep choose_ports(const VerbsOffer& offer) { return rdma_.emplace(environment_).choose(offer, is_near_); }
  void hear(const VerbsStep& theirs);

  [[nodiscard]] bool has_shm() const noexcept { return link_ != nullptr; }
  /// Throws unless the lane that has been settled on is allowed.
  void check() const;
  /// With the shm and cuda_ipc lanes, if there are any.
  Connection conclude(std::string name, const WireName& worker);
  /// Without shm, puts `tcp` in front, or a verbs lane around it. That one is returned, and has to be awaited.
  verbs::StartingLane* add_network(Connection& connection, std::unique_ptr<Lane> tcp);

 private:
  [[nodiscard]] std::vector<std::string> fallbacks() const;
  [[nodiscard]] bool has_verbs() const noexcept { return !has_shm() && rdma_ && rdma_->failure().empty(); }
  [[nodiscard]] bool allows_tcp() const noexcept { return environment_.config.transports.tcp && peer_.allows_tcp != 0; }

  Environment environment_;
  Introduction peer_;
  Terms terms_;
  bool is_near_;
  bool may_share_memory_;
  std::shared_ptr<shm::RingLink> link_;
  std::string no_shm_;
  std::string no_pull_here_;
  std::string no_pull_there_;
  bool may_share_gpus_;
  std::shared_ptr<shm::RingLink> gpu_link_;
  std::string no_gpu_lane_;
  std::optional<RdmaNegotiation> rdma_;
};

}  // namespace weft::detail
