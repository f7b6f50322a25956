cmake_minimum_required(VERSION 3.16)
project(qi_tests LANGUAGES CXX)

set(client ${PROJECT_SOURCE_DIR}/../../../deploy/cpp)
find_package(qi REQUIRED)
add_subdirectory(${client}/example example)
add_executable(driver driver.cpp)
target_include_directories(driver PRIVATE ${client}/src)
target_link_libraries(driver PRIVATE qi::client)
