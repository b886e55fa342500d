// The bar takes what room the terminal has beside the figures.
#include "cp/progress.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <iostream>
#include <sstream>

namespace weft::apps::cp {

std::string in_units(double bytes) {
  constexpr std::array units{"B", "kB", "MB", "GB", "TB"};
  std::size_t unit = 0;
  for (; bytes >= 999.95 && unit + 1 < units.size(); ++unit) bytes /= 1000;
  std::ostringstream text;
  text << std::fixed << std::setprecision(unit == 0 ? 0 : 1) << bytes << ' ' << units[unit];
  return text.str();
}

Progress::~Progress() {
  if (has_bar_) std::cout << "\r\x1b[K" << std::flush;
}

void Progress::show(std::uint64_t done, std::uint64_t total) {
  if (quiet_ || done == 0) return;
  winsize terminal{};
  const bool is_terminal = ioctl(STDOUT_FILENO, TIOCGWINSZ, &terminal) == 0;
  const auto now = Clock::now();
  const bool is_due = is_terminal ? !has_bar_ || done == total || now - shown_ >= std::chrono::milliseconds{100}
                                  : now - shown_ >= std::chrono::seconds{2};
  if (!is_due) return;
  shown_ = now;

  const double share = static_cast<double>(done) / static_cast<double>(total);
  const double seconds = std::chrono::duration<double>{now - start_}.count();
  std::ostringstream figures;
  figures << std::setw(3) << static_cast<int>(share * 100) << "% of " << in_units(static_cast<double>(total))
          << std::setw(10) << in_units(static_cast<double>(done) / seconds) << "/s  ";
  if (done == total) {
    figures << "syncing";
  } else {
    figures << std::fixed << std::setprecision(0) << seconds / share - seconds << " s left";
  }
  if (!is_terminal) {
    std::cout << figures.str() << '\n' << std::flush;
    return;
  }

  constexpr int room_for_figures = 48;
  const int columns = terminal.ws_col > 0 ? terminal.ws_col : 80;
  std::string bar(std::clamp(columns - room_for_figures, 4, 60), '-');
  std::fill_n(bar.begin(), static_cast<int>(share * static_cast<double>(bar.size())), '#');
  std::cout << '\r' << ('[' + bar + "] " + figures.str()).substr(0, columns - 1) << "\x1b[K" << std::flush;
  has_bar_ = true;
}

}  // namespace weft::apps::cp
