find_package(GTest QUIET)
if(NOT GTest_FOUND)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(
    googletest
    GIT_REPOSITORY https://github.com/google/googletest.git
    GIT_TAG release-1.12.1
    GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

# A GoogleTest program, written to the top of the build tree, and the test that runs it.
function(dropforge_test name)
  add_executable(${name} ${ARGN})
  dropforge_warnings(${name})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  target_link_libraries(${name} PRIVATE dropforge GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

if(DROPFORGE_TOOL)
  add_subdirectory(dataset)
  add_subdirectory(tool)
endif()

dropforge_test(core_test core/core_test.cpp)
add_subdirectory(support)
add_subdirectory(gdn)
add_subdirectory(layer)
add_subdirectory(gemm)
add_subdirectory(dense)
add_subdirectory(moe)
add_subdirectory(experts)
add_subdirectory(attention)
add_subdirectory(sparse)
add_subdirectory(rowwise)
add_subdirectory(docs)
if(DROPFORGE_WEBGPU)
  add_subdirectory(webgpu)
endif()

# Installs the library, then builds and runs the C++ example against that copy alone.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/installed")
add_test(NAME install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}"
                              --prefix "${prefix}" --component development)
add_test(
  NAME cpp_example
  COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp"
          "${CMAKE_CURRENT_BINARY_DIR}/example" --build-generator "${CMAKE_GENERATOR}"
          --build-options "-DCMAKE_PREFIX_PATH=${prefix}"
          "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}" "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
          "-DCUDAToolkit_ROOT=${CUDAToolkit_LIBRARY_ROOT}"
          --test-command prefill_then_decode)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(cpp_example PROPERTIES FIXTURES_REQUIRED installed)
