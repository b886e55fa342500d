// Passing settings, addresses and keys between a test and its children.
#include "processes/party.hpp"

namespace weft::test {

Host::Host(const Settings& settings, Mode mode)
    : Side(settings, mode), listener(worker.listen()), settings_(settings) {}

void Host::invite(const Channel& child, const Settings& settings) const {
  tell_settings(child, settings);
  child.tell(listener.address());
}

Endpoint Host::admit(const Channel& child, const Settings& settings) {
  invite(child, settings);
  peer = must(listener.accept());
  // An inline worker has to run until the child is connected too.
  must(peer.receive(Tag{}, MutableBuffer{}));
  return peer;
}

Visitor::Visitor(const Channel& parent, Mode mode) : Side(hear_settings(parent), mode) {
  peer = must(worker.connect(parent.hear()));
  must(peer.send(Tag{}, ConstBuffer{}));
  worker.progress();
}

void tell_settings(const Channel& channel, const Settings& settings) {
  for (const auto& [name, value] : settings.entries()) {
    channel.tell(name);
    channel.tell(value);
  }
  channel.tell("");
}

Settings hear_settings(const Channel& channel) {
  Settings settings;
  for (std::string name; !(name = channel.hear()).empty();) settings.set(name, channel.hear());
  return settings;
}

void tell_key(const Channel& channel, const Side& owner, const Key& key) {
  catch_up(owner.worker);
  channel.tell(key.text());
}

RemoteRegion hear_key(const Channel& channel, const Side& importer) {
  return importer.context.import_key(channel.hear());
}

}  // namespace weft::test
