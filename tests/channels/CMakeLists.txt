# The kernel header's own code on host threads, against the real device actor and lanes, on the simulated driver.
# That is how the queues are tested without a GPU, and under ThreadSanitizer. tests/kernels runs these cases on a GPU.

find_package(GTest CONFIG REQUIRED)

# The case that kills a mapped peer comes last: were it to poison the CUDA context, it would fail all that follow.
add_library(weft_kernel_cases OBJECT
  launch.cpp rig.cpp list_test.cpp put_test.cpp argument_test.cpp order_test.cpp request_test.cpp crowd_test.cpp
  counter_test.cpp failure_test.cpp process_test.cpp ../processes/child.cpp ../processes/party.cpp ../processes/main.cpp)
target_link_libraries(weft_kernel_cases PUBLIC weft_test_support)
target_compile_options(weft_kernel_cases PRIVATE -O0)
set_target_properties(weft_kernel_cases PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

add_executable(weft_channel_tests host_threads.cpp simulated_driver.cpp ../gpu/support/cuda.cpp)
target_link_libraries(weft_channel_tests PRIVATE weft_kernel_cases weft_cuda_headers ${CMAKE_DL_LIBS})
target_compile_options(weft_channel_tests PRIVATE -O1)
add_dependencies(weft_channel_tests weft_simulated_cuda)
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set_target_properties(weft_kernel_cases weft_channel_tests PROPERTIES UNITY_BUILD ON)
endif()

# Starting the binary takes longer than most of its cases do, so they share a few processes.
# With these variables no case has a reason to skip.
foreach(shard RANGE 3)
  add_test(NAME channels.shard_${shard} COMMAND weft_channel_tests --gtest_brief=1)
  set_tests_properties(channels.shard_${shard} PROPERTIES TIMEOUT 600 FAIL_REGULAR_EXPRESSION "Skipped"
    ENVIRONMENT "SIMULATED_CUDA_OPEN=1;GTEST_TOTAL_SHARDS=4;GTEST_SHARD_INDEX=${shard}"
    ENVIRONMENT_MODIFICATION
    "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_cuda>;CUDA_VISIBLE_DEVICES=unset:")
endforeach()
