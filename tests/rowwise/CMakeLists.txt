dropforge_test(rowwise_test plan_test.cpp teams_test.cpp)
target_link_libraries(rowwise_test PRIVATE dropforge_test_support)
# They only describe work, so optimising them would cost more time than it saves.
target_compile_options(rowwise_test PRIVATE -O0)
