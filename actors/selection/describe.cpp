// The selection table as text.
#include "actors/selection/route_selector.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

std::string padded(std::string text, std::size_t width) {
  text.resize(std::max(width, text.size() + 1), ' ');
  return text;
}

std::string row(std::uint64_t from, const std::string& choice, const Cost& cost) {
  return concat("    ", padded(concat("from ", from, " B"), 18), padded(choice, 44),
                decimal_text(cost.fixed_ns / 1000, 2), " us + ", decimal_text(1 / cost.ns_per_byte, 1), " GB/s + ",
                decimal_text(cost.ns_per_segment, 0), " ns a segment\n");
}

}  // namespace

std::string RouteSelector::describe(bool with_gpus) const {
  // A section for each pair of memory kinds, or a single one for host memory if all of those are alike.
  const auto sections = [&](const char* title, const char* between, auto rows) {
    constexpr MemoryKind shared = MemoryKind::shared, heap = MemoryKind::heap, cuda = MemoryKind::cuda;
    const auto section = [&](const char* mine, const char* theirs, const std::string& body) {
      return concat("  ", title, ", ", mine, " memory here ", between, " ", theirs, " memory there\n", body);
    };
    const std::array host{rows(shared, shared), rows(shared, heap), rows(heap, shared), rows(heap, heap)};
    std::string text = std::ranges::count(host, host[0]) == 4
                           ? concat("  ", title, "\n", host[0])
                           : section("allocated", "allocated", host[0]) + section("allocated", "heap", host[1]) +
                                 section("heap", "allocated", host[2]) + section("heap", "heap", host[3]);
    if (!with_gpus) return text;
    return text + section("GPU", "GPU", rows(cuda, cuda)) + section("GPU", "host", rows(cuda, heap)) +
           section("host", "GPU", rows(heap, cuda));
  };
  const auto messages = [&](MemoryKind source, MemoryKind destination) {
    const std::vector<ProtocolChoice>& candidates = tables_->rendezvous[index(source)][index(destination)];
    std::vector<Cost> lines;
    lines.reserve(candidates.size());
    for (const ProtocolChoice& choice : candidates) lines.push_back(choice.cost.plus(announcement_ns_));
    std::string text = eager_below(source) != 0 ? row(0, concat("eager, ", eager_.route), eager_.cost) : "";
    for (const auto& [from, line] : lowest_lines(lines, eager_below(source))) {
      text += row(from, concat(protocol_name(candidates[line].protocol), ", ", candidates[line].route), lines[line]);
    }
    return text;
  };
  std::string text = "protocols, the cheapest for each size:\n" + sections("send", "to", messages);

  for (const Direction direction : {Direction::write, Direction::read}) {
    const char* verb = direction == Direction::write ? "put" : "read";
    text += sections(verb, direction == Direction::write ? "to" : "from", [&](MemoryKind local, MemoryKind remote) {
      const std::span<const RouteChoice> candidates = choices(direction, local, remote, Limit::as_set);
      const auto name = [](const RouteChoice& choice) {
        return choice.is_packed ? "packed, " + choice.route.name : choice.route.name;
      };
      std::vector<Cost> lines;
      for (const RouteChoice& choice : candidates) lines.push_back(choice.route.cost);
      std::string rows;
      for (const auto& [from, line] : lowest_lines(lines)) rows += row(from, name(candidates[line]), lines[line]);
      return rows;
    });
  }
  text += concat("  the eager limit: ", threshold_reason_, "\n");
  if (is_better_copied(0, true)) {
    text += least_bare_window_ == UINT64_MAX
                ? "  a message between two buffers that lie in no region is copied\n"
                : concat("  below ", size_text(least_bare_window_), ", a buffer that lies in no region is copied\n");
  }
  if (forced_ != RendezvousChoice::automatic) text += "  the rendezvous protocol: WEFT_RENDEZVOUS_PROTOCOL\n";
  if (packing_ != PackingChoice::automatic) text += "  packing: WEFT_PACKING\n";
  return text + "  a list is costed with its segments, so many small ones may be packed where one large one is not\n";
}

std::string RouteSelector::describe(std::span<const RouteTrials::Verdict> verdicts, bool is_link_long) const {
  if (is_link_long) return "measured on this endpoint: the link is long, so it sets the speed whichever way is taken\n";
  if (verdicts.empty()) return "measured on this endpoint: nothing yet, so the costs above decide\n";
  std::string text = "measured on this endpoint, which overrules the costs above:\n";
  for (const RouteTrials::Verdict& verdict : verdicts) {
    const TransferClass& of = verdict.of;
    const std::uint64_t size = std::uint64_t{1} << of.size_bits, piece = std::uint64_t{1} << of.piece_bits;
    const auto way = [&](bool is_packed) {
      const RouteChoice& choice =
          choose(of.protocol == Protocol::put ? Direction::write : Direction::read, of.local, of.remote, size,
                 of.piece_bits != 0 ? size / piece : 1, is_packed ? Limit::to_frames : Limit::to_routes);
      const float speed = is_packed ? verdict.packed_gb_per_s : verdict.routed_gb_per_s;
      return concat(choice.route.name, " (", decimal_text(speed, 1), " GB/s)");
    };
    const auto kind = [](MemoryKind memory) { return memory == MemoryKind::heap ? "heap" : "allocated"; };
    text += concat("  ", protocol_name(of.protocol), " of ", size_text(size), " to ", size_text(2 * size),
                   of.piece_bits != 0 ? concat(" in pieces from ", size_text(piece)) : "", ", ", kind(of.local),
                   " here and ", kind(of.remote), " there, ", of.has_company ? "several at once" : "one at a time",
                   ": takes ", way(verdict.is_packed), ", not ", way(!verdict.is_packed), "\n");
  }
  return text;
}

}  // namespace weft::detail
