// Taking figures, and printing them beside their goals.
#include "support/figures.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <stdexcept>

#include "support/child.hpp"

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

void end_row(const char* bound, double goal, bool is_met) {
  has_missed() |= !is_met;
  std::cout << bound << goal << (is_met ? "\n" : "  MISSED\n") << std::flush;
}

}  // namespace

void report(const std::string& what, double figure, const char* unit) {
  start_row(what, figure, unit) << '\n' << std::flush;
}

void report(const std::string& what, double figure, const char* unit, double at_most) {
  start_row(what, figure, unit);
  end_row(" at most ", at_most, figure <= at_most);
}

void report_at_least(const std::string& what, double figure, const char* unit, double at_least) {
  start_row(what, figure, unit);
  end_row(" at least ", at_least, figure >= at_least);
}

void note_missed_goal() { has_missed() = true; }

bool run_in_new_processes(const char* program, const std::function<void()>& part) {
  const pid_t pid = fork();
  if (pid == 0) {
    try {
      child::spawn();
      part();
      _exit(has_missed() ? 1 : 0);
    } catch (const std::exception& error) {
      std::cerr << program << ": " << error.what() << '\n';
      _exit(1);
    }
  }
  int status = 0;
  if (pid < 0 || waitpid(pid, &status, 0) != pid) return false;
  if (WIFSIGNALED(status)) std::cerr << program << ": a part was ended by signal " << WTERMSIG(status) << '\n';
  return status == 0;
}

double percentile(std::vector<double> figures, std::size_t rank) {
  std::ranges::sort(figures);
  return figures.at(figures.size() * rank / 100);
}

double median(std::vector<double> figures) { return percentile(std::move(figures), 50); }

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

void verify(bool is_right, const char* what) {
  if (!is_right) throw std::runtime_error{std::string{what} + " is wrong"};
}

}  // namespace weft::bench
