// Building the sides, memory and lists of a case, and checking what arrived.
#include "channels/rig.hpp"

#include <algorithm>
#include <cstring>

namespace weft::test {

bool ends_in_gpu(Route route) { return route <= Route::tcp_to_gpu; }

const char* transports_of(Route route) {
  if (route == Route::mapped) return "shm,cuda_ipc";
  return route == Route::tcp_to_gpu || route == Route::tcp_to_host ? "tcp" : "shm";
}

std::ostream& operator<<(std::ostream& stream, const Scene& scene) {
  constexpr std::array names{"mapped", "shm_to_gpu", "tcp_to_gpu", "shm_to_host", "shm_to_heap", "tcp_to_host"};
  return stream << names.at(static_cast<std::size_t>(scene.route)) << '_' << name_of(scene.level);
}

std::vector<Scene> scenes(const Routes& routes, const Levels& levels) {
  std::vector<Scene> all;
  for (const Route route : routes) {
    for (const Level level : levels) {
      if (level != Level::warp || machine::is_real()) all.push_back({route, level});
    }
  }
  return all;
}

std::vector<Scene> some_scenes() {
  std::vector<Scene> some;
  std::size_t turn = 0;
  for (const Scene& mapped : scenes({Route::mapped})) {
    some.push_back(mapped);
    for (int i = 0; i < 2; ++i, turn += 2) some.push_back({every_route[1 + turn % 5], mapped.level});
  }
  return some;
}

std::string scene_name(const ::testing::TestParamInfo<Scene>& info) { return ::testing::PrintToString(info.param); }

std::string waiting_scene_name(const ::testing::TestParamInfo<Scene>& info) {
  const Route route = info.param.route;
  return scene_name(info) + (route != Route::mapped && ends_in_gpu(route) ? "_Concurrent" : "");
}

GpuMemory::GpuMemory(std::size_t size, int gpu) : memory_(machine::allocate(size, gpu), machine::release), size_(size) {
  overwrite(bytes(), Bytes(size));
}

Bytes download(std::span<const std::byte> bytes) {
  Bytes content(bytes.size());
  machine::copy(content.data(), bytes.data(), bytes.size());
  return content;
}

void overwrite(std::span<std::byte> bytes, const Bytes& content) {
  machine::copy(bytes.data(), content.data(), content.size());
}

std::uint64_t word_at(const Region& region, std::size_t index) {
  std::uint64_t word = 0;
  machine::copy(&word, region.data() + index * sizeof word, sizeof word);
  return word;
}

void Rig::SetUp() {
  static const std::optional<std::string> obstacle = machine::start();
  if (obstacle) GTEST_SKIP() << *obstacle;
}

Shape Rig::shape(std::uint32_t teams) {
  if (level() == Level::grid) return {level(), scaled(12, 3), scaled(96, 2)};
  return {level(), teams, level() == Level::thread ? 1 : scaled(level() == Level::warp ? 32 : 96, 3)};
}

void Rig::prepare_alone(std::size_t size, const Settings& settings, Mode mode) {
  Settings all{{"transports", transports_of(route())}, {"channel_timeout", "4s"}};
  for (const auto& [name, value] : settings.entries()) all.set(name, value);
  a = &sides.emplace_back(all, mode);
  source = gpu_region(*a, size);
  original_ = pattern(size, source_seed);
  overwrite(source.bytes(), original_);
  expected_.assign(size, std::byte{});
}

void Rig::prepare(std::size_t size, const Settings& settings, Mode mode) {
  prepare_alone(size, settings, mode);
  const auto [side, way_to_it] = add_side(route());
  b = &side;
  a->peer = way_to_it;
  target = region_for(route(), *b, size);
  words = region_for(route(), *b, word_count * sizeof(std::uint64_t));
  catch_up(b->worker);
  list = list_to(a->import(target));
  if (ends_in_gpu(route())) counters = must(make_device_counters(b->worker, words));
  // Otherwise a case could pass without trying the route in its name.
  const std::string text = list.explain();
  if (text.find(route() == Route::mapped ? "mapped" : "queued") == std::string::npos)
    throw std::runtime_error("the list takes another route:\n" + text);
}

std::pair<Side&, Endpoint> Rig::add_side(Route by) {
  Side& side = sides.emplace_back(Settings{{"transports", transports_of(by)}}, Mode::threaded);
  const Listener& listener = listeners.emplace_back(side.worker.listen());
  const Endpoint way_to_it = must(a->worker.connect(listener.address()));
  side.peer = must(listener.accept());
  return {side, way_to_it};
}

Region Rig::gpu_region(const Side& side, std::size_t size, Access access) {
  return side.context.register_memory(gpu_memory_.emplace_back(size).bytes(), access);
}

Region Rig::region_for(Route by, Side& side, std::size_t size) {
  if (ends_in_gpu(by)) return gpu_region(side, size);
  return side.memory(by == Route::shm_to_host ? Memory::allocated : Memory::heap, size);
}

DeviceList Rig::list_to(const RemoteSlice& remote) const { return list_of({{source, remote}, {{}, a->import(words)}}); }

void Rig::expect(const Part& part) {
  std::memcpy(expected_.data() + part.remote_offset, original_.data() + part.local_offset, part.size);
}

Bytes Rig::look_at(const Region& region) const {
  // ThreadSanitizer cannot follow an order that runs through a lane, neither from the last write nor to the next.
  if (b != nullptr) catch_up(b->worker);
  Bytes content = download(region.bytes());
  if (b != nullptr) catch_up(b->worker);
  return content;
}

::testing::AssertionResult Rig::is_as_expected() const {
  const Bytes content = look_at(target);
  if (std::memcmp(content.data(), expected_.data(), content.size()) == 0) return ::testing::AssertionSuccess();
  const auto [got, wanted] = std::ranges::mismatch(content, expected_);
  const auto right_again = std::mismatch(got, content.end(), wanted, std::not_equal_to{}).first;
  return ::testing::AssertionFailure() << right_again - got << " bytes of the target are wrong from byte "
                                       << got - content.begin() << " of " << content.size() << " on: the first is "
                                       << std::to_integer<int>(*got) << ", not " << std::to_integer<int>(*wanted);
}

::testing::AssertionResult Rig::has_arrived(std::uint64_t count) const {
  if (auto flushed = succeeds(list.flush()); !flushed) return flushed << " (in the flush)";
  if (auto matched = is_as_expected(); !matched) return matched;
  Bytes counted = look_at(words);
  if (const std::uint64_t seen = load_word(counted); seen != count)
    return ::testing::AssertionFailure() << "the counter is " << seen << ", not " << count;
  return ::testing::AssertionSuccess();
}

}  // namespace weft::test
