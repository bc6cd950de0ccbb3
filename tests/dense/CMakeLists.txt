dropforge_test(dense_test errors_test.cpp multiply_test.cpp plan_test.cpp product.cpp)
target_link_libraries(dense_test PRIVATE dropforge_test_support)
# They only describe work, so optimising them would cost more time than it saves.
set_source_files_properties(errors_test.cpp multiply_test.cpp plan_test.cpp
                            PROPERTIES COMPILE_OPTIONS -O0)
