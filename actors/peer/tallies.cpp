// Turning tallies into a snapshot.
#include "actors/peer/tallies.hpp"

#include <algorithm>

namespace weft::detail {

const char* protocol_name(Protocol protocol) noexcept {
  static constexpr std::array names{
      "eager", "rendezvous direct", "rendezvous read", "rendezvous fragments", "put", "read", "atomic", "staging"};
  return names[static_cast<std::size_t>(protocol)];
}

void add_rdma(RdmaMetrics& sum, const RdmaMetrics& more) noexcept {
  sum.work_requests += more.work_requests;
  sum.inline_requests += more.inline_requests;
  sum.doorbells += more.doorbells;
  sum.completions += more.completions;
  sum.registrations += more.registrations;
  sum.bytes_copied += more.bytes_copied;
}

Tally& Tallies::of(Protocol protocol, std::string_view route) {
  for (Entry& entry : entries_) {
    if (entry.protocol == protocol && entry.route == route) return entry.tally;
  }
  entries_.push_back({protocol, std::string{route}, {}});
  return entries_.back().tally;
}

void Tallies::add_to(Metrics& metrics) const {
  for (const Entry& entry : entries_) {
    if (entry.tally.operations == 0 && entry.tally.bytes == 0) continue;
    const char* name = protocol_name(entry.protocol);
    auto found = std::ranges::find_if(metrics.protocols, [&](const ProtocolMetrics& known) {
      return known.protocol == name && known.route == entry.route;
    });
    if (found == metrics.protocols.end()) found = metrics.protocols.insert(found, {name, entry.route});
    found->operations += entry.tally.operations;
    found->bytes += entry.tally.bytes;
  }
  metrics.messages_received += received.operations;
  metrics.bytes_received += received.bytes;
  metrics.unexpected_messages += unexpected.operations;
  metrics.unexpected_bytes += unexpected.bytes;
  metrics.list_segments += list_segments;
  metrics.errors += errors;
  metrics.fallbacks += fallbacks;
  metrics.paths_lost += paths_lost;
  add_rdma(metrics.rdma, rdma);
}

}  // namespace weft::detail
