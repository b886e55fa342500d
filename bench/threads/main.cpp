// The benchmark of threads and waiting. Each part gets new processes, so that it finds no thread of another.
#include "threads/threads.hpp"

#include <algorithm>
#include <array>
#include <iostream>

#include "support/cpus.hpp"
#include "support/figures.hpp"

int main(int count, char** arguments) {
  using namespace weft::bench;
  constexpr std::array parts{"mailbox", "coroutine", "oversubscribed", "behind", "turns"};
  const std::string only = count > 1 ? arguments[1] : "";
  if (count > 2 || (count == 2 && std::ranges::count(parts, only) == 0)) {
    std::cerr << "Usage: ./run threads [mailbox | coroutine | oversubscribed | behind | turns]\n"
                 "The status is 1 if a figure misses its goal.\n";
    return only == "--help" || only == "-h" ? 0 : 2;
  }
  if (allowed_cpus().size() < 2) {
    std::cerr << "threads: the parts need two CPUs, and this process may use only one\n";
    return 2;
  }
  bool is_all_met = true;
  const auto run = [&](const char* name, const std::function<void()>& part) {
    if (only.empty() || only == name) is_all_met &= run_in_new_processes("threads", part);
  };
  run("mailbox", mailbox);
  run("coroutine", coroutine);
  run("oversubscribed", oversubscribed);
  for (const char* lane : {"shm", "tcp"}) {
    for (const weft::Mode mode : {weft::Mode::inline_progress, weft::Mode::threaded}) {
      for (const bool is_heap : {false, true}) run("behind", [&] { behind(lane, is_heap, mode); });
    }
    run("turns", [&] { slow_handler(lane); });
  }
  for (const bool is_active : {false, true}) run("turns", [&] { many_clients(is_active); });
  return is_all_met ? 0 : 1;
}
