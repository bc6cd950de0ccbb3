dropforge_test(tool_test attention_test.cpp bench_test.cpp experts_test.cpp explain_test.cpp
               gemm_test.cpp)
target_link_libraries(tool_test PRIVATE dropforge_bench OpenMP::OpenMP_CXX)
target_compile_definitions(tool_test PRIVATE DATASET="${PROJECT_SOURCE_DIR}/dataset"
                                             WIKI="${PROJECT_SOURCE_DIR}/wiki")
