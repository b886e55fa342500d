// How client and server meet. The server cannot make its workers until it has the plan, so a first, short connection
// carries that, and brings back a port for each pair. The first pair uses the same port again.
#include "perf/perf.hpp"

#include <cstdlib>
#include <iostream>
#include <sstream>
#include <stdexcept>

#include "common/conversation.hpp"
#include "common/two_processes.hpp"
#include "common/two_threads.hpp"
#include "perf/team.hpp"

namespace weft::apps::perf {
namespace {

constexpr Tag plan_tag{0x7065'7266};
constexpr std::chrono::seconds meeting_timeout{15};

/// A local server gives up on a client that does not come, since that one has failed.
void run_server(const Place& place, const Announce& announce, bool is_local) {
  const Context context;
  std::optional<Team> team;
  std::vector<Listener> listeners;
  {
    const Worker reception{context, {.mode = Mode::inline_progress, .on_peer_loss = OnPeerLoss::keep_waiting}};
    const Listener listener = reception.listen(place.address(place.port));
    const std::uint16_t port = listener.port();
    announce(port);
    // From any source: a visitor that brings no plan, such as `weft info`, does not use up the one run.
    Future<OwnedMessage> receiving = reception.receive(plan_tag);
    if (is_local) receiving.timeout(meeting_timeout);
    const OwnedMessage request = receiving.get();
    listener.close();

    std::string ports;
    const Result<void> ready = attempt([&] {
      const Plan plan = Plan::decode(request.bytes);
      team.emplace(context, plan, Role::server, place);
      for (std::size_t pair = 0; pair < plan.pairs; ++pair) {
        listeners.push_back(team->link(pair).worker().listen(place.address(pair == 0 ? port : 0)));
        if (pair > 0) ports += std::to_string(listeners.back().port()) + ' ';
      }
    });
    tell(request.source, ready.message());
    ready.value();
    tell(request.source, ports);
  }
  team->serve([&](std::size_t pair) {
    Result<Endpoint> peer = listeners[pair].accept().timeout(meeting_timeout).result();
    if (peer.error() == Errc::timed_out) throw std::runtime_error{"the client sent a test, but did not come to run it"};
    return std::move(peer).value();
  });
}

/// Returns the port of each pair.
std::vector<std::uint16_t> send_plan(const Context& context, const Place& place, const Plan& plan) {
  const Worker worker{context, Mode::inline_progress};
  const std::string address = place.address(place.port);
  const Endpoint server = worker.connect(address).get();
  const std::vector<std::uint64_t> words = plan.encode();
  // Any Weft listener takes the connection, but only a waiting server takes the plan.
  const Result<void> taken = server.send_sync(plan_tag, words).timeout(meeting_timeout).result();
  if (taken.error() == Errc::timed_out || taken.error() == Errc::outcome_unknown)
    throw std::runtime_error{address + " is not a waiting weft perf server"};
  taken.value();
  if (const std::string refusal = hear(worker, server); !refusal.empty()) {
    throw std::runtime_error{"at the server: " + refusal};
  }

  std::vector<std::uint16_t> ports{place.port};
  std::istringstream others{hear(worker, server)};
  for (std::uint16_t port = 0; others >> port;) ports.push_back(port);
  if (ports.size() != plan.pairs) throw std::runtime_error{address + " did not name a port for each pair"};
  return ports;
}

void run_client(const Place& place, const Plan& plan, const Output& output) {
  const Context context;
  const std::vector<std::uint16_t> ports = send_plan(context, place, plan);
  Team team{context, plan, Role::client, place};
  Report report{output};
  team.drive([&](std::size_t pair) { return team.link(pair).worker().connect(place.address(ports[pair])).get(); },
             report);
  report.finish(plan);
}

/// The CPUs are dealt out in turn, the first to the server.
Place local_side(Place place, Role role) {
  std::vector<int> cpus;
  for (std::size_t at = role == Role::server ? 0 : 1; at < place.cpus.size(); at += 2) cpus.push_back(place.cpus[at]);
  place.cpus = cpus;
  return place;
}

/// Nothing has started CUDA yet, which would not survive a fork.
void run_both(const Place& place, const Plan& plan, const Output& output) {
  const auto server = [&](const Announce& announce) { run_server(local_side(place, Role::server), announce, true); };
  const auto client = [&](std::uint16_t port) {
    Place own = local_side(place, Role::client);
    own.port = port;
    run_client(own, plan, output);
  };
  // Kernels of two processes take turns on a GPU, and a ping-pong between them would measure only that.
  if (!plan.from_kernel || !plan.ping_pong()) return run_two_processes(server, client);
  // Streams that shared one of the GPU's queues could find themselves behind a kernel that waits for them.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // NOLINT(concurrency-mt-unsafe): there is one thread so far.
  run_two_threads(server, client);
}

/// A sweep needs no other flag: it measures `tag_bw`, on this machine unless an address says otherwise.
Flags with_sweep_defaults(Flags flags) {
  if (!flags.sweep || flags.test) return flags;
  flags.test = flags.accelerator ? "put_bw" : "tag_bw";
  if (!flags.host && !flags.bind && !flags.port) flags.local = true;
  return flags;
}

}  // namespace

void run(const Flags& typed) {
  const Flags flags = with_sweep_defaults(typed);
  const Place place = read_place(flags);
  const Output output = read_output(flags);
  if (flags.host) return run_client(place, read_plan(flags), output);
  if (flags.local) return run_both(place, read_plan(flags), output);
  const auto announce = [&](std::uint16_t port) {
    std::cout << "listening on " << place.address(port) << '\n' << std::flush;
  };
  run_server(place, announce, false);
}

}  // namespace weft::apps::perf
