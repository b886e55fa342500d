# The weft command and the examples. They see the public API alone.
find_package(CLI11 2.1 CONFIG REQUIRED)

file(GLOB command_sources CONFIGURE_DEPENDS *.cpp common/*.cpp perf/*.cpp)
add_executable(weft ${command_sources})
target_include_directories(weft PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(weft PRIVATE weft::weft CLI11::CLI11)
# As one file it compiles several times faster. That changes what is inlined, so a build that measures goes without.
if(WEFT_SANITIZE)
  set_target_properties(weft PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()

add_executable(weft_hello examples/hello.cpp)
target_link_libraries(weft_hello PRIVATE weft::weft)
