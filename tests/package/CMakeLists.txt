# Holds the shared library and the manual to the public headers. tools/test-package builds consumer/.

# A sanitizer would add nothing to these.
if(WEFT_SANITIZE)
  return()
endif()

find_program(WEFT_PYTHON python3)

function(weft_check name script)
  if(WEFT_PYTHON)
    add_test(NAME package.${name} COMMAND ${WEFT_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  else()
    add_test(NAME package.${name} COMMAND sh -c "echo 'skipped: there is no python3'; exit 77")
  endif()
  set_tests_properties(package.${name} PROPERTIES TIMEOUT 180 SKIP_RETURN_CODE 77)
endfunction()

weft_check(examples check_examples.py ${PROJECT_BINARY_DIR}/manual)
weft_check(links check_links.py)
weft_check(reference check_reference.py)
if(WEFT_INSTALL)
  weft_check(exports check_exports.py $<TARGET_FILE:weft_shared>)
  foreach(language rust go)
    add_test(NAME package.from_${language}
             COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run-in-language ${language} $<TARGET_FILE_DIR:weft_c>)
    set_tests_properties(package.from_${language} PROPERTIES TIMEOUT 180 SKIP_RETURN_CODE 77)
  endforeach()
endif()
