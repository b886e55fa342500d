// Taking figures, and printing them beside their goals.
#include "scale/scale.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <stdexcept>

namespace weft::bench {
namespace {

bool& has_missed() {
  static bool flag = false;
  return flag;
}

std::ostream& start_row(const std::string& what, double figure, const char* unit) {
  return std::cout << std::left << std::setw(72) << what << std::right << std::fixed << std::setprecision(2)
                   << std::setw(9) << figure << ' ' << std::left << std::setw(5) << unit;
}

}  // namespace

void report(const std::string& what, double figure, const char* unit) {
  start_row(what, figure, unit) << '\n' << std::flush;
}

void report(const std::string& what, double figure, const char* unit, double at_most) {
  const bool is_met = figure <= at_most;
  has_missed() |= !is_met;
  start_row(what, figure, unit) << " at most " << at_most << (is_met ? "\n" : "  MISSED\n") << std::flush;
}

bool has_missed_a_goal() { return has_missed(); }

double resident_kib() {
  double size = 0, pages = 0;
  std::ifstream{"/proc/self/statm"} >> size >> pages;
  verify(pages != 0, "/proc/self/statm");
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1024;
}

double median(std::vector<double> figures) {
  std::ranges::sort(figures);
  return figures[figures.size() / 2];
}

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

void drive(const Worker& worker, std::chrono::milliseconds time) {
  const auto end = std::chrono::steady_clock::now() + time;
  while (std::chrono::steady_clock::now() < end) worker.progress(std::chrono::milliseconds{20});
}

void verify(bool is_right, const char* what) {
  if (!is_right) throw std::runtime_error{std::string{what} + " is wrong"};
}

}  // namespace weft::bench
