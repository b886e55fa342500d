// Writes 256 random bits, in hexadecimal.
#include "secret.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <iostream>
#include <system_error>

namespace weft::apps {

void make_secret(const std::string& path) {
  std::array<unsigned char, 64> random{};
  if (::getentropy(random.data(), random.size()) != 0)
    throw std::system_error{errno, std::generic_category(), "cannot get random bytes"};
  std::string text;
  for (const unsigned char byte : random) text += "0123456789abcdef"[byte % 16];
  text += '\n';

  const int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file < 0) throw std::system_error{errno, std::generic_category(), "cannot make " + path};
  errno = ENOSPC;  // A short write sets none.
  const bool is_written = ::write(file, text.data(), text.size()) == std::ssize(text) && ::fsync(file) == 0;
  const int cause = errno;
  ::close(file);
  if (!is_written) {
    ::unlink(path.c_str());
    throw std::system_error{cause, std::generic_category(), "cannot write " + path};
  }
  std::cout << "Made " << path << ". Copy it to every host, and set WEFT_SECRET_FILE to it on each.\n";
}

}  // namespace weft::apps
