set(cases errors_test.cpp layouts_test.cpp pack_test.cpp quantize_test.cpp)
if(DROPFORGE_TOOL) # for its reader of safetensors
  list(APPEND cases golden_test.cpp)
endif()
# They only describe work, so optimising them would cost more time than it saves.
set_source_files_properties(${cases} PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(model.cpp placed.cpp PROPERTIES COMPILE_OPTIONS -O1)

dropforge_test(convert_test model.cpp placed.cpp ${cases})
target_link_libraries(convert_test PRIVATE dropforge_test_support
                                           $<TARGET_NAME_IF_EXISTS:dropforge_dataset>)
