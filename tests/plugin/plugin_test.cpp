// Weft as part of a plugin or an extension module, whose host knows nothing of it.
#include <dlfcn.h>
#include <gtest/gtest.h>

namespace {

TEST(Plugin, LoadsAndMovesAMessage) {
  void* plugin = ::dlopen(WEFT_PLUGIN, RTLD_NOW | RTLD_LOCAL);
  ASSERT_NE(plugin, nullptr) << ::dlerror();  // NOLINT(concurrency-mt-unsafe)
  const auto echo = reinterpret_cast<int (*)(int)>(::dlsym(plugin, "echo"));
  ASSERT_NE(echo, nullptr);
  EXPECT_EQ(echo(42), 42);
}

}  // namespace
