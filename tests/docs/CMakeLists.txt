# The manual's C++ examples, taken from its pages. package.examples fails for one that nothing here includes.

find_package(GTest CONFIG REQUIRED)
include(examples.cmake)
set(examples ${PROJECT_BINARY_DIR}/manual)
weft_cut_examples(${examples})
include_directories(${examples})

add_executable(weft_docs_tests examples_test.cpp)
target_link_libraries(weft_docs_tests PRIVATE weft_test_support Boost::headers GTest::gtest_main)
# An example may define a name that the others take for granted.
target_compile_options(weft_docs_tests PRIVATE -O0 -Wno-shadow)
# GCC warns that ThreadSanitizer ignores the fences inside Asio.
target_compile_options(weft_docs_tests PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
add_test(NAME docs.examples COMMAND weft_docs_tests --gtest_brief=1)

add_executable(weft_docs_store ${PROJECT_SOURCE_DIR}/apps/examples/store.cpp)
target_link_libraries(weft_docs_store PRIVATE weft::weft)
target_compile_options(weft_docs_store PRIVATE -O0)
add_test(NAME docs.store COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run-store $<TARGET_FILE:weft_docs_store>)
set_tests_properties(docs.examples docs.store PROPERTIES TIMEOUT 180)

if(WEFT_CUDA_PROGRAMS)
  add_library(weft_docs_kernels OBJECT kernels.cu)
  target_link_libraries(weft_docs_kernels PRIVATE weft::weft)
endif()
