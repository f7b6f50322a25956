cmake_minimum_required(VERSION 3.16)
project(qi_example LANGUAGES CXX)

find_package(qi 0.1 REQUIRED)
add_executable(control_loop control_loop.cpp)
target_link_libraries(control_loop PRIVATE qi::client)
