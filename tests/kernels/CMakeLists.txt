# The kernel header on a real GPU: the cases in tests/channels, and those that need streams, graphs or a full GPU.
#
# Two words in a case's name let a tool leave it out:
#   - "Concurrent": kernels have to run side by side, Weft's own among them;
#   - "Killed": it kills a process.

if(NOT WEFT_CUDA_PROGRAMS)
  return()
endif()

# nvcc sees the kernel header and nothing else.
add_library(weft_kernel_player OBJECT player.cu)
target_include_directories(weft_kernel_player PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/device/include)

add_executable(weft_kernel_tests runtime.cpp graph_test.cpp stream_test.cpp starvation_test.cpp)
target_link_libraries(weft_kernel_tests PRIVATE weft_kernel_cases weft_kernel_player weft_crash_report CUDA::cudart_static)
target_compile_options(weft_kernel_tests PRIVATE -O0)
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set_target_properties(weft_kernel_tests PROPERTIES UNITY_BUILD ON)
endif()

# One entry, since starting CUDA takes longer than most cases do.
add_test(NAME kernels COMMAND weft_kernel_tests)
set_tests_properties(kernels PROPERTIES LABELS gpu TIMEOUT 600 RESOURCE_LOCK gpu SKIP_REGULAR_EXPRESSION "no usable GPU: ")
