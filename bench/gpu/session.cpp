// Each case has contexts and workers of its own in both processes, since cases differ in their settings.
#include "session.hpp"

#include <optional>

#include "support/child.hpp"

namespace weft::bench {
namespace {

constexpr Tag key_tag{100}, meeting_tag{101};

Settings settings_for(const Setup& setup) {
  Settings settings{{"transports", setup.transports}, {"channel_timeout", "2s"}};
  if (setup.setting != nullptr) settings.set(setup.setting, setup.value);
  return settings;
}

WorkerOptions options_for(Mode mode, Role role) {
  WorkerOptions options{.mode = mode, .spin = std::chrono::nanoseconds::max()};
  if (mode == Mode::threaded) options.cpu = cpu_for(role);
  return options;
}

std::optional<Side>& child_slot() {
  static std::optional<Side> side;
  return side;
}

template <class Function>
void run_at(Place place, const Function& function) {
  if (place.is_in_child) return child::call(function);
  function();
}

}  // namespace

Side::Side(const Setup& setup, Mode mode, Role role, std::byte* gpu_memory)
    : context_(settings_for(setup)),
      local_{context_.register_memory({gpu_memory, Gpu::buffer_size}), context_.allocate(setup.host_size)},
      worker_(context_, options_for(mode, role)) {}

void Side::connect(std::uint16_t port) {
  peer_ = await(worker_.connect("127.0.0.1:" + std::to_string(port)));
  send_keys();
}

void Side::accept() {
  peer_ = await(listener_.accept());
  send_keys();
}

void Side::send_keys() const {
  for (const Region& region : local_) await(peer_.send(key_tag, region.key()));
}

void Side::receive_keys() {
  for (RemoteRegion& region : remote_) region = context_.import_key(await(worker_.receive(key_tag)).bytes);
}

void Side::meet() const {
  await(when_all(peer_.send(meeting_tag, {}), peer_.receive(meeting_tag, {})));
  // An inline worker may still hold the message, and nobody drives it once this has returned.
  while (worker_.progress()) {
  }
}

DeviceList Side::device_list(Kind kind) const {
  const Element element{local(Kind::gpu), remote(kind)};
  return await(make_device_list(worker_, {&element, 1}));
}

Side open_session(const Setup& setup) {
  const std::uint16_t port = child::call(
      [setup] { return child_slot().emplace(setup, setup.peer_mode, Role::peer_worker, Gpu::get().memory()).port(); });
  Side side{setup, setup.mode, Role::worker, Gpu::get().memory()};
  child::start([] {
    child_side().accept();
    child_side().receive_keys();
    child_side().meet();
  });
  side.connect(port);
  side.receive_keys();
  side.meet();
  child::finish();
  return side;
}

Side& child_side() {
  std::optional<Side>& side = child_slot();
  if (!side) throw std::logic_error{"no session is open"};
  return *side;
}

Place here(const Side& side, Kind kind, std::size_t offset) { return {side.local(kind).data() + offset, false}; }

Place there(Kind kind, std::size_t offset) {
  return {child::call([=] { return here(child_side(), kind, offset).address; }), true};
}

double verified(Place from, Place to, const Layout& layout, const std::function<double()>& move) {
  const std::uint64_t seed = new_seed(), poison = new_seed();
  run_at(to, [=] { Gpu::get().fill(to.address, layout.extent(), poison); });
  run_at(from, [=] { Gpu::get().fill(from.address, layout.extent(), seed); });
  const double result = move();
  run_at(to, [=] { Gpu::get().verify(to.address, layout, seed); });
  return result;
}

}  // namespace weft::bench
