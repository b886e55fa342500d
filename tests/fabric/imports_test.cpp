// Changing the imports of a library that has other users.
#include <dlfcn.h>
#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

namespace weft::test {
namespace {

TEST(FabricImports, ASealedLibrarysSocketsCloseOnExecAlsoAfterWeftWasUnloaded) {
  void* opener = ::dlopen(OPENER_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  void* plugin = ::dlopen(PLUGIN_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  ASSERT_TRUE(opener != nullptr && plugin != nullptr);
  const auto flags_of_a_socket = [&] {
    const int socket = reinterpret_cast<int (*)()>(::dlsym(opener, "open_socket"))();
    const int flags = ::fcntl(socket, F_GETFD);
    ::close(socket);
    return flags;
  };
  EXPECT_EQ(flags_of_a_socket(), 0);
  reinterpret_cast<void (*)(void*)>(::dlsym(plugin, "change_imports"))(opener);
  EXPECT_EQ(flags_of_a_socket(), FD_CLOEXEC);
  ::dlclose(plugin);
  EXPECT_EQ(flags_of_a_socket(), FD_CLOEXEC);
  ::dlclose(opener);
}

}  // namespace
}  // namespace weft::test
