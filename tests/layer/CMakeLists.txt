set(cases conv_test.cpp errors_test.cpp layer_test.cpp norm_test.cpp plan_test.cpp)
# They only describe work, so optimising them would cost more time than it saves.
set_source_files_properties(${cases} PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(scene.cpp judge.cpp PROPERTIES COMPILE_OPTIONS -O1)

dropforge_test(layer_test judge.cpp scene.cpp ${cases})
target_link_libraries(layer_test PRIVATE dropforge_test_support)
