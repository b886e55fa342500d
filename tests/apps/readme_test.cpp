// The README's example is the one that the build compiles and the tests run.
#include <gmock/gmock.h>

#include <fstream>
#include <sstream>
#include <string>

namespace weft::test {
namespace {

std::string text_of(const std::string& path) {
  const std::ifstream file{WEFT_SOURCE_DIR "/" + path};
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

TEST(Readme, ShowsTheWholeExample) {
  const std::string example = text_of("apps/examples/hello.cpp");
  ASSERT_FALSE(example.empty());
  EXPECT_THAT(text_of("README.md"), ::testing::HasSubstr("```cpp\n" + example + "```\n"));
}

}  // namespace
}  // namespace weft::test
