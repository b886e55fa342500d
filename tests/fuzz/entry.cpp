// libFuzzer's way into a target. `--seeds-under=FOLDER` first writes the target's seeds into FOLDER/seeds.
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "fuzz/target.hpp"

namespace weft::fuzz {

void require(bool holds, std::string_view promise, std::source_location where) {
  if (holds) return;
  std::cerr << where.file_name() << ':' << where.line() << ": it is not true that " << promise << '\n';
  std::abort();
}

std::vector<detail::Bytes> steps_in(detail::Bytes input, std::size_t most) {
  const std::string text = text_of(input);
  std::vector<detail::Bytes> steps;
  for (std::size_t at = 0, end = 0; at < text.size() && steps.size() < most; at = end + step_mark.size()) {
    end = std::min(text.find(step_mark, at), text.size());
    steps.push_back(input.subspan(at, end - at));
  }
  return steps;
}

namespace {

void write_seeds(const std::filesystem::path& folder) {
  std::filesystem::remove_all(folder / "seeds");
  std::filesystem::create_directories(folder / "seeds");
  unsigned number = 0;
  for (const std::string& seed : seeds()) {
    std::ofstream file{folder / "seeds" / std::to_string(++number), std::ios::binary};
    require(static_cast<bool>(file << seed), "a seed can be written");
  }
}

}  // namespace
}  // namespace weft::fuzz

// NOLINTBEGIN(readability-identifier-naming): libFuzzer looks these names up.
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  constexpr std::string_view flag = "--seeds-under=";
  for (const std::string_view argument : std::span{*arguments, static_cast<std::size_t>(*count)}) {
    if (argument.starts_with(flag)) weft::fuzz::write_seeds(argument.substr(flag.size()));
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  weft::fuzz::try_input(std::as_bytes(std::span{data, size}));
  return 0;
}
// NOLINTEND(readability-identifier-naming)
