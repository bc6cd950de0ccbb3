set(cases attend_test.cpp errors_test.cpp merge_test.cpp plan_test.cpp)
# They only describe work, so optimising them would cost more time than it saves.
set_source_files_properties(${cases} PROPERTIES COMPILE_OPTIONS -O0)

dropforge_test(attention_test scene.cpp ${cases})
target_link_libraries(attention_test PRIVATE dropforge_test_support)
