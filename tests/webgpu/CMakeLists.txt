set(cases buffers_test.cpp faults_test.cpp)
target_sources(gdn_test PRIVATE guest.cpp ${cases})
set_source_files_properties(guest.cpp ${cases} TARGET_DIRECTORY gdn_test
                            PROPERTIES COMPILE_OPTIONS "-O0;${dropforge_webgpu_flags}")

# With lavapipe at hand the tests run on it, and must not skip. Otherwise they take any adapter.
cmake_path(GET DROPFORGE_WGPU_LIBRARY PARENT_PATH library_dir)
file(GLOB lavapipe "${library_dir}/../share/vulkan/icd.d/lvp_icd*.json")

function(dropforge_webgpu_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  if(lavapipe)
    set_tests_properties(
      ${name} PROPERTIES FAIL_REGULAR_EXPRESSION "no WebGPU device" ENVIRONMENT
      "VK_DRIVER_FILES=${lavapipe};MESA_SHADER_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/shaders")
  else()
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "found no adapter")
  endif()
endfunction()

function(dropforge_webgpu_cases name filter)
  dropforge_webgpu_test(${name} gdn_test --gtest_brief=1 "--gtest_filter=${filter}" ${ARGN})
endfunction()

# A CPU takes many minutes over every case on every target, so that is left to `ctest -C full`.
# Otherwise the cases sized for the Hopper kernel's schedules are left out, and the other two
# targets take those in which they differ most from the first.
set(large "Schedules.*:*.QuarterOfAMillionTokens/*:*.Flashinfer3565*")
set(slow "${large}:*.DecodeBatches/*:*.PrefillCutAnywhere*:*.RepeatedRuns*")
dropforge_webgpu_cases(webgpu_auto "*/webgpu_auto:WebGpu*-${large}")
dropforge_webgpu_cases(webgpu_split "*/webgpu_split-${slow}:Gates.*:States.Pool*")
dropforge_webgpu_cases(webgpu_general "*/webgpu_general-${slow}:Property.*:States.*:Serving.*")
dropforge_webgpu_cases(webgpu_full "*/webgpu_*" CONFIGURATIONS full)
set_tests_properties(webgpu_full PROPERTIES TIMEOUT 7200)

# The program in the docs.
set(page "${PROJECT_SOURCE_DIR}/docs/webgpu.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${page}")
file(READ "${page}" text)
string(REGEX MATCH "```cpp\n([^`]*)```" block "${text}")
file(CONFIGURE OUTPUT example.cpp CONTENT "@CMAKE_MATCH_1@" @ONLY)
add_executable(webgpu_example "${CMAKE_CURRENT_BINARY_DIR}/example.cpp")
dropforge_warnings(webgpu_example)
target_link_libraries(webgpu_example PRIVATE dropforge)
dropforge_webgpu_test(webgpu_example webgpu_example)

if(DROPFORGE_TOOL)
  set(bench dropforge_cli bench "${PROJECT_SOURCE_DIR}/dataset" --device webgpu --warmup-runs 0
            --iterations 1 --num-trials 1 --filter)
  dropforge_webgpu_test(webgpu_bench ${bench} prefill-h4-8-1x128,decode-h4-8-b1)
  dropforge_webgpu_test(webgpu_bench_general ${bench} prefill-h4-8-1x128 --backend general)
  # What WebGPU lacks is left out, and is no failure.
  dropforge_webgpu_test(webgpu_bench_leaves_out ${bench}
                        kda-decode-h32-32-b1,kda-decode-h12-12-b8-bounded,commit-h4-8,dense-5x130)
  set_tests_properties(webgpu_bench_leaves_out PROPERTIES PASS_REGULAR_EXPRESSION
                       "\n3 workloads are left out.*\n1 passed, 0 failed\n")

  # The program starts with no WebGPU library loaded, and a missing adapter is an error in words.
  add_test(NAME webgpu_not_linked COMMAND "${CMAKE_OBJDUMP}" -p $<TARGET_FILE:dropforge_cli>)
  set_tests_properties(webgpu_not_linked PROPERTIES FAIL_REGULAR_EXPRESSION "wgpu|vulkan|RUNPATH")
  add_test(NAME webgpu_no_adapter COMMAND ${bench} decode-h4-8-b1)
  set_tests_properties(
    webgpu_no_adapter PROPERTIES PASS_REGULAR_EXPRESSION "^dropforge: WebGPU found no adapter"
    ENVIRONMENT "VK_DRIVER_FILES=${CMAKE_CURRENT_BINARY_DIR}/absent.json")
endif()
