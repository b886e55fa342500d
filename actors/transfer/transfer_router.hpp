// The ways to move bytes to one peer: the packer, a striper for each lane, and the table of costs that picks one.
#pragma once

#include "actors/transfer/packer.hpp"
#include "actors/transfer/striper.hpp"

namespace weft::detail {

class TransferRouter : Immovable {
 public:
  explicit TransferRouter(PeerServices& peer) noexcept : peer_(peer), packer_(peer, *this) {}

  /// The first lane to be added carries the frames. `update_routes` must follow the last.
  Striper& add_lane(BulkLane& lane) { return *stripers_.emplace_back(std::make_unique<Striper>(peer_.loop(), lane)); }
  /// Makes the table of costs anew from the lanes' capabilities.
  void update_routes();
  /// Posts no more chunks.
  void close() noexcept {
    for (const auto& striper : stripers_) striper->close();
  }
  /// Forgets the lanes, which have handed every chunk back.
  void remove_lanes() noexcept { stripers_.clear(); }

  /// The route that the constants give a transfer.
  [[nodiscard]] const RouteChoice& choose(const Transfer::Plan& plan,
                                          RouteSelector::Limit limit = RouteSelector::Limit::as_set) const;
  /// The route that a transfer tries first, which is `usual` or has been measured against that. If the ticket is open
  /// on return, `trials()` must be told of the transfer's end.
  [[nodiscard]] const RouteChoice& choose_by_trial(const Transfer::Plan& plan, Protocol protocol,
                                                   const RouteChoice& usual, RouteTrials::Ticket& ticket);
  /// The row of a rendezvous whose bytes the peer has moved. With no route, there were none to move.
  [[nodiscard]] MetricsRow& row_for_peers_route(OperationKind kind, Protocol protocol, RouteId route) const;
  /// While they are corked, lanes may hold chunks back so as to start them together.
  void cork(bool is_corked) {
    for (const auto& striper : stripers_) striper->lane().cork(is_corked);
  }

  /// Counts, and logs once, that a slower route has to stand in.
  void note_fallback(const std::string& reason);
  [[nodiscard]] std::span<const std::string> fallbacks() const noexcept { return fallbacks_; }
  /// The error of a transfer that needs a fallback which the settings forbid.
  [[nodiscard]] Error forbidden_fallback() const;

  [[nodiscard]] PeerServices& peer() const noexcept { return peer_; }
  [[nodiscard]] const RouteSelector& selector() const noexcept { return selector_; }
  [[nodiscard]] RouteTrials& trials() noexcept { return trials_; }
  [[nodiscard]] const RouteTrials& trials() const noexcept { return trials_; }
  [[nodiscard]] Packer& packer() noexcept { return packer_; }
  [[nodiscard]] Striper& striper(std::size_t lane) const noexcept { return *stripers_[lane]; }

 private:
  [[nodiscard]] const RouteChoice& cheapest(const Transfer::Plan& plan, RouteSelector::Limit limit) const noexcept;

  PeerServices& peer_;
  RouteSelector selector_;
  RouteTrials trials_;
  Packer packer_;
  std::vector<std::unique_ptr<Striper>> stripers_;
  std::vector<std::string> fallbacks_;
};

}  // namespace weft::detail
