# Simulated RDMA cards: a stand-in for libibverbs, and the program that plays the cards. control.hpp says how to use them.

set(folder ${PROJECT_BINARY_DIR}/simulated_verbs)

file(GLOB sources CONFIGURE_DEPENDS library/*.cpp)
add_library(weft_simulated_verbs MODULE ${sources})
target_link_options(weft_simulated_verbs PRIVATE LINKER:-soname,libibverbs.so.1 LINKER:-Bsymbolic
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/library/versions.map)
set_target_properties(weft_simulated_verbs PROPERTIES OUTPUT_NAME ibverbs SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${folder})
add_custom_command(TARGET weft_simulated_verbs POST_BUILD COMMAND ${CMAKE_COMMAND} -E create_symlink libibverbs.so.1
                   ${folder}/libmlx5.so.1)

file(GLOB sources CONFIGURE_DEPENDS fabric/*.cpp)
add_executable(weft_simulated_fabric ${sources})
target_compile_definitions(weft_simulated_fabric PRIVATE SIMULATED_VERBS_FOLDER="${folder}")
add_dependencies(weft_simulated_fabric weft_simulated_verbs)

foreach(target weft_simulated_verbs weft_simulated_fabric)
  target_include_directories(${target} PRIVATE .)
  target_include_directories(${target} SYSTEM PRIVATE ${IBVERBS_INCLUDE_DIR})
  # GCC takes a batch's files for headers.
  target_compile_options(${target} PRIVATE -O1 $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endforeach()

# Runs those cases of a test program on the cards. Further arguments are options of weft_simulated_fabric.
function(weft_simulated_verbs_test name program filter)
  add_dependencies(${program} weft_simulated_fabric)
  add_test(NAME simulated.verbs.${name} COMMAND weft_simulated_fabric ${ARGN} $<TARGET_FILE:${program}> --gtest_brief=1
           --gtest_filter=${filter})
  set_tests_properties(simulated.verbs.${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION
                       " 0 tests from")
endfunction()

weft_simulated_verbs_test(conformance weft_conformance_tests */verbs --hostile 1)
weft_simulated_verbs_test(checker weft_checker_tests *verbs* --hostile 2 --infiniband)
set_tests_properties(simulated.verbs.conformance simulated.verbs.checker PROPERTIES ENVIRONMENT TEST_VERBS=emulated)
if(WEFT_CUDA)
  set_tests_properties(simulated.verbs.checker PROPERTIES ENVIRONMENT "TEST_VERBS=emulated;SIMULATED_CUDA_RDMA=1"
    ENVIRONMENT_MODIFICATION
    "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_cuda>;CUDA_VISIBLE_DEVICES=unset:")
endif()
if(WEFT_BUILD_APPS)
  weft_simulated_verbs_test(check weft_apps_tests SimulatedCheck.*)
  if(WEFT_CUDA)
    add_dependencies(weft_apps_tests weft_simulated_cuda)
    set_tests_properties(simulated.verbs.check PROPERTIES ENVIRONMENT SIMULATED_CUDA_RDMA=1 ENVIRONMENT_MODIFICATION
      "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_cuda>;CUDA_VISIBLE_DEVICES=unset:")
  endif()
endif()

# A program starts where libibverbs is missing or broken, and says what the cards lack.
if(WEFT_BUILD_APPS)
  file(WRITE ${folder}/broken/libibverbs.so.1 "")
  add_test(NAME simulated.verbs.no_library COMMAND weft_simulated_fabric ${CMAKE_COMMAND} -E env
           LD_LIBRARY_PATH=${folder}/broken $<TARGET_FILE:weft> info)
  set_tests_properties(simulated.verbs.no_library PROPERTIES TIMEOUT 180 SKIP_RETURN_CODE 77
                       PASS_REGULAR_EXPRESSION "the kernel has sim., sim., but libibverbs cannot be loaded")
endif()
