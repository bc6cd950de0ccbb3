set(cases errors_test.cpp exact_test.cpp list_test.cpp plan_test.cpp schedules_test.cpp
          serving_test.cpp shapes_test.cpp)
if(DROPFORGE_TOOL) # for its reader of safetensors
  list(APPEND cases golden_test.cpp)
endif()
# They only describe work, so optimising them would cost more time than it saves.
set_source_files_properties(${cases} spec.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The tests of experts have the same operands.
add_library(dropforge_test_operands STATIC coded.cpp spec.cpp)
dropforge_warnings(dropforge_test_operands)
target_link_libraries(dropforge_test_operands PUBLIC dropforge_test_support)

dropforge_test(gemm_test product.cpp ${cases})
target_link_libraries(gemm_test PRIVATE dropforge_test_operands
                                        $<TARGET_NAME_IF_EXISTS:dropforge_dataset>)
