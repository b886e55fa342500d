// Both halves of each loop: this process's, and the child's.
#include "threads/loops.hpp"

#include <thread>

#include "support/child.hpp"

namespace weft::bench {
namespace {

std::uint64_t write_new_content(const Side& near) {
  static std::uint64_t seed = 0;
  write_pattern(near.region.bytes(), ++seed);
  return seed;
}

void verify_at_child(std::uint64_t seed) {
  child::call([seed] { verify_pattern(far_side().region.bytes(), seed); });
}

void receive_words() {
  const Side& side = far_side();
  std::byte* const words = side.region.data();
  const Endpoint sender = side.worker.receive(word_tag, MutableBuffer{}).get().source;
  sender.send(word_tag, {}).get();
  stream([&](std::size_t i) { return side.worker.receive(word_tag, word(words, i)); },
         [](Future<Message>& received) { received.get(); });
  sender.send(word_tag, {}).get();
}

void answer_pings() {
  const Worker& worker = far_side().worker;
  for (std::uint64_t number = 1; number != 0;) {
    worker.receive(ping_tag, std::span{&number, 1}).get().source.send(ping_tag, std::span{&number, 1}).get();
  }
}

}  // namespace

std::vector<RemoteSlice> remote_words(const Side& near) {
  std::vector<RemoteSlice> slices(stream_length);
  for (std::size_t i = 0; i < stream_length; ++i) {
    slices[i] = near.remote.slice(i * sizeof(std::uint64_t), sizeof(std::uint64_t));
  }
  return slices;
}

void put_words(const Side& near, std::span<const RemoteSlice> targets) {
  std::byte* const words = near.region.data();
  stream([&](std::size_t i) { return near.peer.put(word(words, i), targets[i]); }, [](Future<>& put) { put.get(); });
  near.peer.flush().get();
}

void send_words(const Side& near) {
  std::byte* const words = near.region.data();
  stream([&](std::size_t i) { return near.peer.send(word_tag, word(words, i)); }, [](Future<>& sent) { sent.get(); });
  near.peer.receive(word_tag, {}).get();
}

double seconds_with_idle_child(const Side& near, const std::function<void()>& work) {
  child::start([] { far_side().worker.receive(word_tag, MutableBuffer{}).get(); });
  std::this_thread::sleep_for(std::chrono::milliseconds{2});  // A child that shares a CPU has to fall asleep first.
  const double seconds = seconds_of(work);
  near.peer.send_sync(word_tag, {}).get();
  child::finish();
  return seconds;
}

double seconds_to_put(const Side& near, const std::function<void()>& work) {
  const std::uint64_t seed = write_new_content(near);
  const double seconds = seconds_with_idle_child(near, work);
  verify_at_child(seed);
  return seconds;
}

double seconds_to_send(const Side& near, const std::function<void()>& work) {
  const std::uint64_t seed = write_new_content(near);
  child::start([] { receive_words(); });
  near.peer.send(word_tag, {}).get();  // The clock starts once the child is awake.
  near.peer.receive(word_tag, {}).get();
  const double seconds = seconds_of(work);
  child::finish();
  verify_at_child(seed);
  return seconds;
}

void ping(const Side& near, std::uint64_t number) {
  std::uint64_t answer = ~number;
  Future<> sent = near.peer.send(ping_tag, std::span{&number, 1});
  near.peer.receive(ping_tag, std::span{&answer, 1}).get();
  sent.get();
  verify(answer == number, "an answer");
}

void while_answering(const Side& near, const std::function<void()>& work) {
  child::start([] { answer_pings(); });
  ping(near, 1);  // The clock starts once the child is awake.
  work();
  ping(near, 0);
  child::finish();
}

void answer_active_pings() {
  far_side().worker.on_active_message(1, [](const ActiveMessage& message) { message.source.send(ping_tag, {}); });
}

void active_ping(const Side& near) {
  Future<Message> answer = near.peer.receive(ping_tag, {});
  near.peer.send_active(1, {});
  answer.get();
}

std::vector<double> paced_times_us(const Side& near, int count, const std::function<void()>& operation) {
  Future<Note> never = near.worker.next_note();
  std::vector<double> times_us(static_cast<std::size_t>(count));
  for (double& time_us : times_us) {
    never.wait_for(std::chrono::microseconds{100});
    time_us = 1e6 * seconds_of(operation);
  }
  never.cancel();
  return times_us;
}

}  // namespace weft::bench
