# They only describe work, so optimising them would cost more time than it saves.
set_source_files_properties(attend_test.cpp PROPERTIES COMPILE_OPTIONS -O0)

dropforge_test(sparse_test attend_test.cpp scene.cpp)
target_link_libraries(sparse_test PRIVATE dropforge_test_support)
