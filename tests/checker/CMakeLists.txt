# The memory checker. The simulation links its library too.

file(GLOB shared CONFIGURE_DEPENDS *.cpp)
add_library(weft_checker STATIC ${shared})
target_include_directories(weft_checker PUBLIC ..)
target_link_libraries(weft_checker PUBLIC weft::weft)
set_source_files_properties(stamps.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O2)

add_executable(weft_checker_tests processes/process_stage.cpp processes/process_player.cpp processes/host_test.cpp
               ../processes/child.cpp ../processes/holdings.cpp ../processes/party.cpp ../processes/main.cpp)
target_link_libraries(weft_checker_tests PRIVATE weft_checker weft_test_support)
target_compile_options(weft_checker_tests PRIVATE -O0)
gtest_discover_tests(weft_checker_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES TEST_PREFIX checker.
                     TEST_FILTER -*Gpu* PROPERTIES TIMEOUT 180)

if(WEFT_CUDA)
  set(gpu_sources processes/gpu_test.cpp ../gpu/support/allocation.cpp ../gpu/support/cuda.cpp)
  target_sources(weft_checker_tests PRIVATE ${gpu_sources})
  target_link_libraries(weft_checker_tests PRIVATE weft_cuda_headers ${CMAKE_DL_LIBS})
  add_dependencies(weft_checker_tests weft_simulated_cuda)
  # ThreadSanitizer would report the simulated GPU's overlapping copies, which the checker asks for.
  if(NOT WEFT_SANITIZE MATCHES thread)
    add_test(NAME simulated.checker COMMAND weft_checker_tests --gtest_filter=*Gpu*)
    set_tests_properties(simulated.checker PROPERTIES TIMEOUT 300 FAIL_REGULAR_EXPRESSION SKIPPED ENVIRONMENT_MODIFICATION
      "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_cuda>;CUDA_VISIBLE_DEVICES=unset:")
  endif()
endif()
