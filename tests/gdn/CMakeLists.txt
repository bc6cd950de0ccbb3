set(cases
    checkpoints_test.cpp cpu_test.cpp drafts_test.cpp errors_test.cpp gates_test.cpp
    invariance_test.cpp judge_test.cpp kda_test.cpp plan_test.cpp property_test.cpp
    reports_test.cpp schedules_test.cpp serving_test.cpp shapes_test.cpp states_test.cpp)
# They only describe work, so optimising them would cost more time than it saves.
set_source_files_properties(${cases} PROPERTIES COMPILE_OPTIONS -O0)

dropforge_test(gdn_test emulation.cpp expected.cpp problem.cpp verify.cpp ${cases})
target_link_libraries(gdn_test PRIVATE dropforge_test_support)
# tests/webgpu runs the rest.
set_tests_properties(gdn_test PROPERTIES ENVIRONMENT "GTEST_FILTER=-*webgpu*:WebGpu*")
