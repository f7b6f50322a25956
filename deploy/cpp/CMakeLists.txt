cmake_minimum_required(VERSION 3.16)
project(qi VERSION 0.1.0 LANGUAGES CXX)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

find_package(Boost 1.74 REQUIRED CONFIG)
find_package(OpenSSL REQUIRED)
find_package(Threads REQUIRED)
# Its CMake package has another name in each release.
find_path(MSGPACK_INCLUDE_DIR msgpack.hpp REQUIRED)

add_library(qi_client src/client.cpp src/controller.cpp src/link.cpp src/planner.cpp src/socket.cpp src/wire.cpp)
add_library(qi::client ALIAS qi_client)
set_target_properties(qi_client PROPERTIES EXPORT_NAME client POSITION_INDEPENDENT_CODE ON)
target_compile_features(qi_client PUBLIC cxx_std_17)
target_include_directories(qi_client
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(qi_client SYSTEM PRIVATE ${Boost_INCLUDE_DIRS} ${MSGPACK_INCLUDE_DIR})
target_link_libraries(qi_client PRIVATE OpenSSL::SSL Threads::Threads)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/qi)
write_basic_package_version_file(qi-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS qi_client EXPORT qi-targets)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT qi-targets NAMESPACE qi:: DESTINATION ${package})
install(FILES qi-config.cmake ${PROJECT_BINARY_DIR}/qi-config-version.cmake DESTINATION ${package})
