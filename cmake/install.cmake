# What `cmake --install` puts in place, and the .deb that CPack makes of it. No installed file names the prefix, so the
# tree may be moved.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# All that an installation needs built.
add_custom_target(weft_installed)
add_dependencies(weft_installed weft_static weft_shared weft_c)

install(TARGETS weft_static weft_shared weft_c EXPORT weft INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
foreach(folder ${public_folders})
  install(DIRECTORY ${folder}/weft TYPE INCLUDE)
endforeach()
install(FILES apps/c/include/weft.h TYPE INCLUDE)
install(FILES README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
if(WEFT_BUILD_APPS)
  install(TARGETS weft)
  add_dependencies(weft_installed weft)
endif()

# What a program that links the static library links too, and the Debian packages that let it.
set(system_libraries ssl crypto)
set(recommended libssl-dev)
if(WEFT_VERBS)
  list(APPEND recommended libibverbs1 ibverbs-providers)
endif()
list(APPEND system_libraries ${CMAKE_DL_LIBS} rt pthread)

set(generated ${PROJECT_BINARY_DIR}/package)
configure_file(cmake/weft-config.cmake.in ${generated}/weft-config.cmake @ONLY)
write_basic_package_version_file(${generated}/weft-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT weft NAMESPACE weft:: FILE weft-targets.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/weft)
install(FILES ${generated}/weft-config.cmake ${generated}/weft-config-version.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/weft)

set(pc_folder ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX BASE_DIRECTORY ${pc_folder} OUTPUT_VARIABLE pc_prefix)
string(REGEX REPLACE /$ "" pc_prefix ${pc_prefix})
# A folder that was given as an absolute path stays one.
cmake_path(APPEND pc_libdir "\${prefix}" ${CMAKE_INSTALL_LIBDIR})
cmake_path(APPEND pc_includedir "\${prefix}" ${CMAKE_INSTALL_INCLUDEDIR})
# A wholly static program also links what those libraries need. `Requires.private` would make every user install them.
find_package(PkgConfig QUIET)
set(pc_private)
foreach(library ${system_libraries})
  if(PKG_CONFIG_FOUND AND library MATCHES "ssl|crypto")
    pkg_check_modules(weft_${library} QUIET lib${library})
  endif()
  list(APPEND pc_private ${library} ${weft_${library}_STATIC_LIBRARIES})
endforeach()
list(JOIN pc_private " -l" pc_private)
foreach(name weft weft-c)
  configure_file(cmake/${name}.pc.in ${generated}/${name}.pc @ONLY)
  install(FILES ${generated}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()

# A project that embeds Weft makes its own packages.
if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The Weft maintainers" CACHE STRING "The package's Maintainer field")
  set(CPACK_PACKAGE_DESCRIPTION "The shared and static libraries, their headers, the manual and the weft command.")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libs)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  # This also has the package run ldconfig.
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY >=)
  set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
  list(JOIN recommended ", " CPACK_DEBIAN_PACKAGE_RECOMMENDS)
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
