# One test binary for each folder, made of every source file in it.
#
# Two kinds of case get their own treatment, by name:
#   - a suite or case with "Alone" in its name runs while nothing else does: it needs gigabytes, or both cores;
#   - every other case must be content with a busy machine.

# Most of a file's compile time goes to the headers and templates that all of them use, so a folder's files are
# compiled in batches. A name at namespace scope, even in an unnamed namespace, must therefore be unique in its folder.
# With -DCMAKE_UNITY_BUILD=OFF each file is compiled by itself.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)

find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(weft_test_support STATIC ${support_sources})
target_include_directories(weft_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(weft_test_support PUBLIC weft::weft GTest::gmock)
target_compile_definitions(weft_test_support PRIVATE WEFT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

function(weft_suite folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  set(target weft_${folder}_tests)
  add_executable(${target} ${sources})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE ${ARGN} GTest::gmock)
  target_compile_definitions(${target} PRIVATE WEFT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  # Optimising the cases takes far longer than running them. Loops over many bytes belong in support/.
  target_compile_options(${target} PRIVATE -O0)

  # Under a sanitizer, starting this binary takes longer than most of its cases do, so they share a few processes.
  if(WEFT_SANITIZE AND folder STREQUAL actors)
    foreach(shard RANGE 7)
      add_test(NAME ${folder}.shard_${shard} COMMAND ${target} --gtest_brief=1
               --gtest_filter=-${cases_for_the_other_sanitizer})
      set_tests_properties(${folder}.shard_${shard} PROPERTIES TIMEOUT 900
                           ENVIRONMENT "GTEST_TOTAL_SHARDS=8;GTEST_SHARD_INDEX=${shard}")
    endforeach()
    if(WEFT_SANITIZE MATCHES thread)
      # These suites call an inline worker from several threads.
      set(suites BareNote Counters DrivenByHand FastPaths InlineWorker LeavingPeer Posting WorkerRun)
      list(TRANSFORM suites REPLACE .+ Lanes/\\0.*_inline*)
      list(JOIN suites : suites)
      add_test(NAME ${folder}.inline_from_threads COMMAND ${target} --gtest_brief=1 --gtest_filter=${suites})
      set_tests_properties(${folder}.inline_from_threads PROPERTIES TIMEOUT 900 FAIL_REGULAR_EXPRESSION " 0 tests from")
    endif()
    return()
  endif()
  set(discovery DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES TEST_PREFIX ${folder}.)
  gtest_discover_tests(${target} ${discovery} TEST_FILTER -*Alone* PROPERTIES TIMEOUT 180)
  gtest_discover_tests(${target} ${discovery} TEST_FILTER *Alone* PROPERTIES TIMEOUT 600 RUN_SERIAL TRUE)
endfunction()

weft_suite(engine weft_engine weft_internals GTest::gtest_main)
weft_suite(transports weft_transports weft_internals GTest::gtest_main)
weft_suite(actors weft_test_support weft_internals GTest::gtest_main)
weft_suite(handshake weft_test_support weft_internals OpenSSL::SSL GTest::gtest_main)
# These mostly drive their lanes and peers from one thread.
if(NOT WEFT_SANITIZE MATCHES thread)
  weft_suite(conformance weft_test_support weft_internals GTest::gtest_main)
  if(WEFT_CUDA)
    target_sources(weft_conformance_tests PRIVATE gpu/support/allocation.cpp gpu/support/cuda.cpp)
    set_source_files_properties(gpu/support/allocation.cpp gpu/support/cuda.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    target_compile_definitions(weft_conformance_tests PRIVATE WEFT_TEST_GPU_MEMORY)
    target_link_libraries(weft_conformance_tests PRIVATE weft_cuda_headers ${CMAKE_DL_LIBS})
    add_dependencies(weft_conformance_tests weft_simulated_cuda)
    add_test(NAME simulated.conformance COMMAND weft_conformance_tests --gtest_filter=*/Chunks.*/cuda_ipc:*/Close.*/cuda_ipc)
    set_tests_properties(simulated.conformance PROPERTIES TIMEOUT 180 FAIL_REGULAR_EXPRESSION SKIPPED ENVIRONMENT_MODIFICATION
      "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_cuda>;CUDA_VISIBLE_DEVICES=unset:")
  endif()
  weft_suite(wire weft_test_support weft_internals GTest::gtest_main)
  if(WEFT_CUDA)
    target_sources(weft_wire_tests PRIVATE wire/cuda/bad_ipc_messages_test.cpp)
    target_link_libraries(weft_wire_tests PRIVATE weft_cuda_headers)
    add_dependencies(weft_wire_tests weft_simulated_cuda)
    add_test(NAME simulated.wire COMMAND weft_wire_tests --gtest_filter=BadIpcMessages.*)
    set_tests_properties(simulated.wire PROPERTIES TIMEOUT 180 FAIL_REGULAR_EXPRESSION SKIPPED ENVIRONMENT_MODIFICATION
      "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_cuda>;CUDA_VISIBLE_DEVICES=unset:")
  endif()
endif()
weft_suite(c weft_test_support weft_c_objects GTest::gtest_main)
weft_suite(observe weft_test_support GTest::gtest_main)
find_path(WEFT_NVTX nvtx3/nvToolsExt.h PATHS ${CUDAToolkit_INCLUDE_DIRS})
if(WEFT_CUDA AND WEFT_NVTX)
  add_library(weft_nvtx_recorder MODULE observe/nvtx/recorder.cpp)
  target_link_libraries(weft_nvtx_recorder PRIVATE weft_cuda_headers)
  add_dependencies(weft_observe_tests weft_nvtx_recorder)
  target_compile_definitions(weft_observe_tests PRIVATE WEFT_NVTX_RECORDER="$<TARGET_FILE:weft_nvtx_recorder>")
endif()
# Has its own main, since the binary also plays the peer.
weft_suite(processes weft_test_support)
# Replaces malloc, which no other suite should run on, and which a sanitizer has taken.
if(NOT WEFT_SANITIZE)
  weft_suite(allocation weft_test_support GTest::gtest_main)
endif()
add_subdirectory(checker)
if(WEFT_FABRIC AND TARGET weft_conformance_tests)
  add_subdirectory(fabric)
endif()
# These two replace the steady clock. They have one thread, and so nothing for ThreadSanitizer.
if(NOT WEFT_SANITIZE MATCHES thread)
  weft_suite(protocols weft_actors weft_internals GTest::gtest_main)
  # Has its own main, for the flags that replay a seed or run many.
  weft_suite(simulation weft_checker weft_internals)
  add_test(NAME simulation.faults_can_be_planted COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/simulation/plant-faults --check)
endif()
if(WEFT_BUILD_APPS)
  weft_suite(apps weft_test_support weft_command_parts GTest::gtest_main)
endif()

function(weft_program_under_test program macro)
  if(TARGET weft_apps_tests AND TARGET ${program})
    add_dependencies(weft_apps_tests ${program})
    target_compile_definitions(weft_apps_tests PRIVATE ${macro}="$<TARGET_FILE:${program}>")
  endif()
endfunction()

weft_program_under_test(weft WEFT_COMMAND)
weft_program_under_test(weft_hello WEFT_HELLO)

if(WEFT_BUILD_APPS)
  weft_suite(samples weft_test_support weft_samples GTest::gtest_main)
  target_sources(weft_samples_tests PRIVATE apps/program.cpp apps/damaging_relay.cpp)
  target_compile_definitions(weft_samples_tests PRIVATE WEFT_COMMAND="$<TARGET_FILE:weft>")
  add_dependencies(weft_samples_tests weft)
  if(WEFT_CUDA)
    target_compile_definitions(weft_samples_tests PRIVATE WEFT_SIMULATED_CUDA="$<TARGET_FILE_DIR:weft_simulated_cuda>")
    add_dependencies(weft_samples_tests weft_simulated_cuda)
  endif()
endif()

# A sanitizer's runtime belongs to the program, so a library that is built with one cannot stand by itself.
if(NOT WEFT_SANITIZE)
  add_library(weft_test_plugin MODULE plugin/module/plugin.cpp)
  target_link_libraries(weft_test_plugin PRIVATE weft::weft)
  weft_suite(plugin GTest::gtest_main ${CMAKE_DL_LIBS})
  add_dependencies(weft_plugin_tests weft_test_plugin)
  target_compile_definitions(weft_plugin_tests PRIVATE WEFT_PLUGIN="$<TARGET_FILE:weft_test_plugin>")
endif()

# What `./run test-rdma` runs.
if(WEFT_VERBS AND WEFT_BUILD_APPS AND NOT WEFT_SANITIZE)
  add_custom_target(weft_verbs_suites)
  add_dependencies(weft_verbs_suites weft_actors_tests weft_processes_tests weft_allocation_tests weft_apps_tests
                   weft_rdma_tests weft_conformance_tests weft_checker_tests)
  if(WEFT_CUDA)
    add_dependencies(weft_verbs_suites weft_gpu_tests)
  endif()
endif()

if(WEFT_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  add_subdirectory(fuzz)
endif()
