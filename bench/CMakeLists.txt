find_package(benchmark REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(weft_bench ${sources})
target_link_libraries(weft_bench PRIVATE weft::weft weft_internals benchmark::benchmark_main)
