set(cases errors_test.cpp grouped_test.cpp layer_test.cpp plan_test.cpp)
# They only describe work, so optimising them would cost more time than it saves.
set_source_files_properties(${cases} layouts.cpp PROPERTIES COMPILE_OPTIONS -O0)

dropforge_test(experts_test block.cpp layouts.cpp operands.cpp product.cpp ${cases})
target_link_libraries(experts_test PRIVATE dropforge_test_operands)
