# The two libraries that users link: libweft.a and libweft.so, both made of the rooms' objects.

set(rooms weft_engine weft_transports weft_actors weft_device)
list(TRANSFORM rooms REPLACE .+ $<TARGET_OBJECTS:\\0> OUTPUT_VARIABLE objects)
list(TRANSFORM rooms REPLACE .+ $<TARGET_FILE:\\0> OUTPUT_VARIABLE archives)
set(public_folders engine/include actors/include device/include)
list(TRANSFORM public_folders PREPEND ${PROJECT_SOURCE_DIR}/)

foreach(kind static shared)
  string(TOUPPER ${kind} type)
  add_library(weft_${kind} ${type} ${objects})
  add_library(weft::${kind} ALIAS weft_${kind})
  set_target_properties(weft_${kind} PROPERTIES OUTPUT_NAME weft EXPORT_NAME ${kind} LINKER_LANGUAGE CXX
                                                LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  target_compile_features(weft_${kind} INTERFACE cxx_std_20)
  target_include_directories(weft_${kind} INTERFACE "$<BUILD_INTERFACE:${public_folders}>")
  # The rooms add no code a second time. They bring the system's libraries along.
  target_link_libraries(weft_${kind} PRIVATE $<BUILD_INTERFACE:weft_device>)
  if(NOT WEFT_INSTALL)
    set_target_properties(weft_${kind} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
endforeach()

# A linker cannot export what the compiler has hidden.
if(WEFT_INSTALL)
  set_property(TARGET ${rooms} PROPERTY CXX_VISIBILITY_PRESET)
endif()

set(exports ${PROJECT_BINARY_DIR}/weft.map)
add_custom_command(
  OUTPUT ${exports}
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DARCHIVES=${archives}" -DOUTPUT=${exports}
          -P ${CMAKE_CURRENT_LIST_DIR}/exports.cmake
  DEPENDS ${rooms} ${CMAKE_CURRENT_LIST_DIR}/exports.cmake
  VERBATIM)
target_sources(weft_shared PRIVATE ${exports})

# Public structures grow from one minor release to the next, so each has a library name of its own.
set_target_properties(weft_shared PROPERTIES VERSION ${PROJECT_VERSION} LINK_DEPENDS ${exports}
                                             SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
# -Bsymbolic-functions: its calls to its own public functions are direct, as they are in the static library.
# nodelete: threads that have used Weft run its code when they exit, which may be after a dlclose.
target_link_options(weft_shared PRIVATE LINKER:--version-script=${exports} LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
# A sanitizer's runtime belongs to the program.
if(NOT WEFT_SANITIZE AND NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  target_link_options(weft_shared PRIVATE LINKER:-z,defs)
endif()
