// What bench/rdma-figures runs in its guests, and the figures from simulated cards.
#include "figures.hpp"

#include <cstring>
#include <iostream>
#include <sstream>
#include <vector>

void weft::bench::verify_and_clear(std::span<std::byte> arrived, std::span<const std::byte> expected) {
  if (std::memcmp(arrived.data(), expected.data(), arrived.size()) != 0) throw std::runtime_error("a payload is wrong");
  std::memset(arrived.data(), 0, arrived.size());
}

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto is = [&](const char* command, std::size_t arguments) {
    return words.size() == arguments + 1 && words[0] == command;
  };
  const auto rounds = [&] {
    if (int count = 0; std::istringstream{words.back()} >> count && count > 0) return count;
    throw std::invalid_argument("a count must be a number above 0, not \"" + words.back() + '"');
  };
  if (is("count", 1)) {
    weft::bench::count_operations(rounds());
  } else if (is("serve", 1)) {
    weft::bench::serve_reads(words[1]);
  } else if (is("read", 3)) {
    weft::bench::time_reads(words[1], words[2], rounds());
  } else if (is("peers", 1)) {
    weft::bench::weigh_peers(rounds());
  } else if (is("failover", 1)) {
    weft::bench::time_failover(rounds());
  } else {
    std::cerr << "Usage: weft_rdma_bench count ROUNDS | serve ADDRESS | read ADDRESS ADDRESS ROUNDS\n"
                 "bench/rdma-figures runs these on Soft-RoCE, and prints the tables.\n"
                 "Under weft_simulated_fabric: weft_rdma_bench peers COUNT | failover ROUNDS\n";
    return 2;
  }
  return 0;
} catch (const std::exception& exception) {
  std::cerr << "weft_rdma_bench: " << exception.what() << '\n';
  return 1;
}
