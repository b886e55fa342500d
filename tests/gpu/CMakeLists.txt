# GPU memory through Weft's public API. One binary runs twice: on the machine's driver, and on the simulated one.

find_package(GTest CONFIG REQUIRED)

# A program that links this says where it crashed. Its exported symbols name the frames even after `strip`.
add_library(weft_crash_report OBJECT crash/report.cpp)
target_link_libraries(weft_crash_report PRIVATE weft_test_support)
target_link_options(weft_crash_report INTERFACE -rdynamic)

file(GLOB cases CONFIGURE_DEPENDS *.cpp)
file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_executable(weft_gpu_tests ${cases} ${support} ../processes/child.cpp ../processes/party.cpp ../processes/main.cpp)
target_link_libraries(weft_gpu_tests PRIVATE weft_test_support weft_crash_report weft_internals weft_cuda_headers ${CMAKE_DL_LIBS})
target_compile_options(weft_gpu_tests PRIVATE -O0)
# Each file would spend longer on the headers than on itself.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set_target_properties(weft_gpu_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
set_source_files_properties(support/image.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O2)
add_dependencies(weft_gpu_tests weft_simulated_cuda)

# Starting CUDA takes longer than most cases do, so they share a process.
add_test(NAME gpu.all COMMAND weft_gpu_tests --gtest_brief=1)
set_tests_properties(gpu.all PROPERTIES LABELS gpu TIMEOUT 600 RESOURCE_LOCK gpu SKIP_REGULAR_EXPRESSION "no usable GPU")

function(weft_simulated_gpu_test name filter environment)
  add_test(NAME simulated.gpu.${name} COMMAND weft_gpu_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(simulated.gpu.${name} PROPERTIES TIMEOUT 900 FAIL_REGULAR_EXPRESSION "no usable GPU"
    ENVIRONMENT "${environment}" ENVIRONMENT_MODIFICATION
    "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_cuda>;CUDA_VISIBLE_DEVICES=unset:")
endfunction()

# These interrupt operations, which a slow GPU keeps in flight for longer.
set(races *Cancelling*:*Endings*:*PeerDeath*:*TakingBack*)
weft_simulated_gpu_test(races ${races}-${cases_for_the_other_sanitizer} SIMULATED_CUDA_LAG_US=100)
# ThreadSanitizer is slow to follow the simulated GPU's memory. A third of the cases still has most on one of their routes.
set(shards 0)
if(NOT WEFT_SANITIZE MATCHES thread)
  list(APPEND shards 1 2)
endif()
foreach(shard IN LISTS shards)
  weft_simulated_gpu_test(shard_${shard} -${races}:${cases_for_the_other_sanitizer}
                          "GTEST_TOTAL_SHARDS=3;GTEST_SHARD_INDEX=${shard}")
endforeach()

if(COMMAND weft_simulated_verbs_test)
  # Those cases that depend most on the card. The others pass there too, and take four times as long.
  set(card_cases GpuCancelling.APut* GpuEndings.Cutting* GpuKinds.PrivateVirtual* GpuTransferRoutes.* GpuMessageRoutes.*
                 GpuPages.Shuffled* GpuTakingBack.NothingMoves* GpuWords.ACounter* GpuWords.ANote*)
  list(TRANSFORM card_cases REPLACE ".+" "Routes/\\0/verbs_inline_together")
  list(JOIN card_cases : card_cases)
  weft_simulated_verbs_test(gpu weft_gpu_tests ${card_cases} --hostile 4)
  set_tests_properties(simulated.verbs.gpu PROPERTIES ENVIRONMENT "SIMULATED_CUDA_RDMA=1;TEST_VERBS=emulated"
    ENVIRONMENT_MODIFICATION
    "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_cuda>;CUDA_VISIBLE_DEVICES=unset:")
endif()
