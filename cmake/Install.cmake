# What `cmake --install` gives. Installed files find each other by relative paths, so the prefix can
# be chosen at install time and moved afterwards.
include(CMakePackageConfigHelpers)

set(packaging ${PROJECT_SOURCE_DIR}/packaging)
set(generated ${PROJECT_BINARY_DIR}/packaging)

# ---- Component runtime ----

install(TARGETS decoded decodectl COMPONENT runtime)
set_target_properties(decodectl PROPERTIES INSTALL_RPATH $ORIGIN/${DECODED_BIN_TO_LIB})
foreach(backend decoded_cuda decoded_hip)
  if(TARGET ${backend})
    install(TARGETS ${backend} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT runtime)
  endif()
endforeach()

# ---- Component service, which the wheel leaves out ----

# systemd looks under lib/ whatever the library folder is, and finds the programs by their names.
install(FILES systemd/decoded@.service systemd/decoded-http@.service systemd/decoded-mps.service
  DESTINATION lib/systemd/system COMPONENT service)
install(FILES systemd/decoded.sysusers RENAME decoded.conf
  DESTINATION lib/sysusers.d COMPONENT service)
install(FILES systemd/decoded.env systemd/alerts.yml
  DESTINATION ${CMAKE_INSTALL_DATADIR}/decoded COMPONENT service)

# ---- Component development ----

file(RELATIVE_PATH pkgconfig_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
string(REGEX REPLACE "/$" "" pkgconfig_to_prefix ${pkgconfig_to_prefix})
file(RELATIVE_PATH prefix_to_lib ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH prefix_to_include ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

# Installs `target` as decoded::`exported` for CMake, and as `module` for pkg-config.
function(install_library target exported module description)
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${exported})
  install(TARGETS ${target} EXPORT decoded
    LIBRARY COMPONENT runtime NAMELINK_COMPONENT development
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  string(REPLACE "-" "_" library ${module})
  configure_file(${packaging}/library.pc.in ${generated}/${module}.pc @ONLY)
  install(FILES ${generated}/${module}.pc
    DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)
endfunction()

install_library(decoded_client client decoded "Client of the decoded daemon")
install_library(decoded_kernels kernels decoded-kernels "The kernels of decoded, with no daemon")
install(DIRECTORY client/include/ kernels/include/ proto/include/ TYPE INCLUDE COMPONENT development)

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/decoded)
install(EXPORT decoded NAMESPACE decoded:: FILE decodedConfig.cmake
  DESTINATION ${cmake_folder} COMPONENT development)
write_basic_package_version_file(${generated}/decodedConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${generated}/decodedConfigVersion.cmake
  DESTINATION ${cmake_folder} COMPONENT development)

# ---- Component manual ----

# A page is made by running its program, which a sanitized or foreign build may not allow.
if(NOT DECODED_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  foreach(program decoded decodectl)
    set(page ${generated}/${program}.1.gz)
    add_custom_command(OUTPUT ${page}
      COMMAND ${packaging}/man-page.sh $<TARGET_FILE:${program}> ${page}
      DEPENDS ${program} ${packaging}/man-page.sh ${packaging}/${program}.1.in VERBATIM)
    add_custom_target(${program}_manual ALL DEPENDS ${page})
    install(FILES ${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man1 COMPONENT manual)
  endforeach()
endif()
install(DIRECTORY docs/ TYPE DOC COMPONENT manual)
install(DIRECTORY client/examples client/python/examples TYPE DOC COMPONENT manual
  PATTERN __pycache__ EXCLUDE)
