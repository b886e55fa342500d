# Holds the shared library and the manual to the public headers. tools/test-package builds consumer/.

find_program(WEFT_PYTHON python3)

function(weft_check name script)
  if(WEFT_PYTHON)
    add_test(NAME package.${name} COMMAND ${WEFT_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  else()
    add_test(NAME package.${name} COMMAND sh -c "echo 'skipped: there is no python3'; exit 77")
  endif()
  set_tests_properties(package.${name} PROPERTIES TIMEOUT 180 SKIP_RETURN_CODE 77)
endfunction()

if(WEFT_INSTALL AND NOT WEFT_SANITIZE)
  weft_check(exports check_exports.py $<TARGET_FILE:weft_shared>)
endif()
