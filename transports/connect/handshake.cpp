// What both sides of a handshake decide in the same way.
#include "transports/connect/handshake.hpp"

#include <bit>
#include <mutex>

#include "engine/support/text.hpp"
#include "transports/api/gpu.hpp"
#include "transports/topology/sysfs.hpp"

namespace weft::detail {
namespace {

/// Empty if it cannot be read. That may be for want of a descriptor, so only an answer is kept.
std::string boot_id() {
  static std::mutex mutex;
  static WireText<40> id;
  const std::scoped_lock lock{mutex};
  if (id.text().empty()) id = std::string_view{first_line("/proc/sys/kernel/random/boot_id")};
  return id.text();
}

/// Why a side that has not tried process_vm_readv makes no use of it.
constexpr std::string_view ring_by_choice = "WEFT_SHM_COPY is ring";

}  // namespace

Introduction Introduction::of(const Environment& environment) {
  const Config& config = environment.config;
  return {.versions = {},
          .context = environment.domain.id,
          .host = std::string_view{boot_id()},
          .eager_credit = config.eager_credit,
          .max_unexpected = config.max_unexpected,
          .allows_shm = static_cast<std::uint8_t>(config.transports.shm),
          .allows_tcp = static_cast<std::uint8_t>(config.transports.tcp),
          .has_gpu_driver = static_cast<std::uint8_t>(environment.gpu_support != nullptr),
          .allows_cuda_ipc = static_cast<std::uint8_t>(config.transports.cuda_ipc),
          .has_cards = static_cast<std::uint8_t>(environment.cards != nullptr)};
}

WireName WireName::of(std::string_view name) {
  WireName wire;
  name.copy(wire.characters.data(), wire.characters.size());
  return wire;
}

std::string WireName::text() const {
  return printable({characters.data(), ::strnlen(characters.data(), characters.size())});
}

std::uint64_t features_of(const Config& config) noexcept {
  const std::uint64_t secret = config.secrets.empty() ? 0 : static_cast<std::uint64_t>(Feature::secret);
  return secret | static_cast<std::uint64_t>(Feature::baton);
}

JoinKeys::JoinKeys(const Welcome& welcome, const std::optional<SessionKey>& session, const Config& config)
    : link{welcome.door.text(), config.shm_directory, welcome.token, sizeof(shm::Layout)} {
  if (!session) return;
  using Words = std::array<std::uint64_t, 4>;
  const auto words = std::bit_cast<Words>(session->derive("door"));
  if (!link.socket_name.empty()) link.socket_name = concat("weft-", words[0]);
  link.token = {words[2], words[3]};
  join_key = session->derive("joins");
}

void check_not_rejected(const WireMessage& message) {
  if (!message.holds<Rejection>()) return;
  const auto rejection = message.take<Rejection>();
  Errc code = Errc::connection_refused;
  for (const Errc known : {Errc::unreachable, Errc::fallback_forbidden, Errc::protocol_error}) {
    if (rejection.code == static_cast<std::uint64_t>(known)) code = known;
  }
  make_error(code, "the peer refused: ", rejection.reason.text()).raise();
}

void reject(HandshakeSocket& conversation, const Error& cause) noexcept {
  if (conversation.socket() < 0 || conversation.message().holds<Rejection>()) return;
  const Rejection rejection{static_cast<std::uint64_t>(code_of(cause)), std::string_view{cause.message()}};
  static_cast<void>(attempt([&] { conversation.send(rejection); }));
}

Negotiation::Negotiation(const Environment& environment, const Introduction& peer, Terms terms)
    : environment_(environment), peer_(peer), terms_(terms) {
  const Introduction mine = Introduction::of(environment);
  // Where a side does not know its host, trying is the way to find out.
  is_near_ = peer.host.text() == mine.host.text() || peer.host.text().empty() || mine.host.text().empty();
  may_share_memory_ = mine.allows_shm != 0 && peer.allows_shm != 0 && is_near_;
  if (mine.has_gpu_driver == 0 || peer.has_gpu_driver == 0) {
    no_gpu_lane_ = "one side has no CUDA driver";
  } else if (mine.allows_cuda_ipc == 0 || peer.allows_cuda_ipc == 0) {
    no_gpu_lane_ = "one side's WEFT_TRANSPORTS leaves it out";
  } else if (!is_near_) {
    no_gpu_lane_ = "the peer is on another host";
  }
  may_share_gpus_ = no_gpu_lane_.empty();
}

ShmStep Negotiation::report(const Result<std::shared_ptr<shm::RingLink>>& link) {
  link_ = link ? *link : nullptr;
  no_shm_ = link.message();
  if (link_) {
    const bool is_ring = environment_.config.shm_copy == ShmCopyChoice::ring;
    no_pull_here_ = is_ring ? std::string{ring_by_choice} : link_->probe_pull(peer_.context);
  }
  return {std::string_view{no_shm_}, std::string_view{no_pull_here_}};
}

void Negotiation::hear(const ShmStep& theirs) {
  no_pull_there_ = theirs.no_pull.text();
  if (theirs.failure.text().empty()) return;
  link_ = nullptr;
  no_shm_ = theirs.failure.text();
}

GpuStep Negotiation::report_gpu(const Result<std::shared_ptr<shm::RingLink>>& link) {
  gpu_link_ = link ? *link : nullptr;
  no_gpu_lane_ = link.message();
  return {std::string_view{no_gpu_lane_}};
}

void Negotiation::hear(const GpuStep& theirs) {
  if (theirs.failure.text().empty()) return;
  gpu_link_ = nullptr;
  no_gpu_lane_ = theirs.failure.text();
}

void Negotiation::hear(const VerbsStep& theirs) {
  if (rdma_) rdma_->hear(theirs);
}

std::vector<std::string> Negotiation::fallbacks() const {
  std::vector<std::string> reasons;
  if (!has_shm() && may_share_memory_) {
    reasons.push_back(
        concat(has_verbs() ? "verbs" : "tcp", " stands in for shm, though the peer is on this host: ", no_shm_));
  }
  if (!has_shm() && rdma_ && !has_verbs()) reasons.push_back("tcp stands in for verbs: " + rdma_->failure());
  if (!has_shm() || environment_.config.shm_copy == ShmCopyChoice::ring) return reasons;
  for (const auto& [side, reason] : {std::pair{"here", no_pull_here_}, std::pair{"at the peer", no_pull_there_}}) {
    if (reason.empty() || reason == ring_by_choice) continue;
    reasons.push_back(concat("process_vm_readv fails ", side, " (", reason, "), so heap memory goes through the ring"));
  }
  return reasons;
}

void Negotiation::check() const {
  const Config& config = environment_.config;
  if (!has_shm() && !has_verbs() && !allows_tcp()) {
    const bool both_allow_shm = config.transports.shm && peer_.allows_shm != 0;
    const std::string shm = may_share_memory_ ? no_shm_
                            : both_allow_shm  ? "they are on different hosts"
                                              : "one side does not allow it";
    make_error(Errc::unreachable, "the two sides share no lane. No tcp: one side does not allow it. No shm: ", shm,
               ". No verbs: ", rdma_ ? rdma_->failure() : "one side has no RDMA device, or does not allow it",
               ". Check WEFT_TRANSPORTS on both.")
        .raise();
  }
  // The ring is no slower than process_vm_readv, so it counts as a fallback to refuse only if pull was asked for.
  const std::vector<std::string> reasons = fallbacks();
  if (!config.allow_fallback && !reasons.empty() && (!has_shm() || config.shm_copy == ShmCopyChoice::pull)) {
    make_error(Errc::fallback_forbidden, "WEFT_FALLBACK is error, and ", reasons.front()).raise();
  }
}

Connection Negotiation::conclude(std::string name, const WireName& worker) {
  Connection connection{.name = std::move(name),
                        .worker_name = worker.text(),
                        .context = peer_.context,
                        .message_credit = peer_.max_unexpected,
                        .byte_credit = peer_.eager_credit,
                        .lanes = {},
                        .fallbacks = fallbacks(),
                        .may_use_gpus = environment_.gpu_support != nullptr || peer_.has_gpu_driver != 0,
                        .no_gpu_lane = no_gpu_lane_,
                        .terms = terms_};
  if (has_shm()) {
    const bool is_ring = environment_.config.shm_copy == ShmCopyChoice::ring;
    connection.lanes.push_back(shm::make_lane(
        environment_, link_, {no_pull_here_.empty(), no_pull_there_.empty() && !is_ring}, terms_.has(Feature::baton)));
  }
  if (gpu_link_) connection.lanes.push_back(environment_.gpu_support->make_lane(environment_, gpu_link_));
  return connection;
}

verbs::StartingLane* Negotiation::add_network(Connection& connection, std::unique_ptr<Lane> tcp) {
  verbs::StartingLane* starting = nullptr;
  if (has_verbs()) {
    auto lane = rdma_->make_lane(std::move(tcp), allows_tcp(), peer_.has_gpu_driver != 0);
    starting = lane.get();
    tcp = std::move(lane);
  }
  connection.lanes.insert(connection.lanes.begin(), std::move(tcp));
  return starting;
}

}  // namespace weft::detail
