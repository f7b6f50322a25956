include(CMakeFindDependencyMacro)
find_dependency(OpenSSL)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/qi-targets.cmake")
