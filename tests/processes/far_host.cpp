// The far host is a child that carries out one command at a time.
#include "processes/far_host.hpp"

namespace weft::test {
namespace {

template <class... Parts>
std::string concat(const Parts&... parts) {
  return (::testing::Message() << ... << parts).GetString();
}

struct Server : Side {
  explicit Server(const Channel& parent)
      : Side(hear_settings(parent), Mode::threaded),
        offered(filled(Memory::allocated, FarHost::memory_size, FarHost::seed)),
        listener(worker.listen("0.0.0.0:0")) {
    tell_key(parent, *this, offered.key());
    parent.tell(std::to_string(listener.port()));
  }

  Region offered;
  Listener listener;  // Keeps the endpoints, which nobody accepts.
};

void obey(const Channel& parent) {
  const Network network{parent};
  parent.tell("isolated");
  std::optional<Server> server;
  while (const std::optional<std::string> command = parent.next_command()) {
    if (command == "serve") {
      server.emplace(parent);
    } else if (command == "await carrier") {
      network.await_carrier(parent.hear());
    } else {
      network.ip(*command);
    }
    parent.tell("done");
  }
}

}  // namespace

FarHost::FarHost(const Network& here, int links)
    : child_([](const Channel& parent) { obey(parent); }, new_network_namespace()) {
  Network::introduce(child_);
  child_.await("isolated");
  for (int link = 0; link < links; ++link) {
    const std::string rail = "rail" + std::to_string(link);
    const std::string subnet = "10.77." + std::to_string(link);
    here.ip(concat("link add ", rail, " type veth peer name ", rail, " netns ", child_.pid()));
    here.ip(concat("address add ", subnet, ".1/24 dev ", rail));
    here.ip(concat("link set ", rail, " up"));
    ip(concat("address add ", subnet, ".2/24 dev ", rail));
    ip(concat("link set ", rail, " up"));
    here.await_carrier(rail);
    await_carrier(rail);
  }
}

void FarHost::await_carrier(const std::string& interface) const {
  child_.tell("await carrier");
  child_.tell(interface);
  child_.await("done");
}

void FarHost::ip(const std::string& arguments) const {
  child_.tell(arguments);
  child_.await("done");
}

Result<RemoteRegion> FarHost::connect(Side& side, const Settings& far_settings) const {
  child_.tell("serve");
  tell_settings(child_, far_settings);
  RemoteRegion memory = hear_key(child_, side);
  const std::string address = "10.77.0.2:" + child_.hear();
  child_.await("done");
  const Result<Endpoint> peer = wait(side.worker.connect(address));
  if (!peer) return peer.failure();
  side.peer = *peer;
  return memory;
}

}  // namespace weft::test
