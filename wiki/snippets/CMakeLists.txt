# Hopper's snippets are programs, which the test checks and does not time. They are compiled as one
# file, because the toolkit's headers take longer than any of them.
file(GLOB programs CONFIGURE_DEPENDS sm90a/*.cu)
list(TRANSFORM programs REPLACE ".+" "#include \"\\0\"\n")
string(JOIN "" includes ${programs})
file(CONFIGURE OUTPUT programs.cu CONTENT "@includes@" @ONLY)

add_executable(wiki_snippets harness.cpp "${CMAKE_CURRENT_BINARY_DIR}/programs.cu")
dropforge_warnings(wiki_snippets)
set_target_properties(wiki_snippets PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
target_include_directories(wiki_snippets PRIVATE .)
target_link_libraries(wiki_snippets PRIVATE dropforge)
target_compile_options(
  wiki_snippets
  PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--default-stream=per-thread>")
add_test(NAME wiki_snippets COMMAND wiki_snippets)
set_tests_properties(wiki_snippets PROPERTIES SKIP_RETURN_CODE 77)

# Blackwell's are only compiled.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
  message(STATUS "Dropforge: the wiki's Blackwell snippets need CUDA 13, and are not compiled")
else()
  file(GLOB snippets CONFIGURE_DEPENDS sm100a/*.cu)
  add_library(snippets_sm100a OBJECT ${snippets})
  dropforge_warnings(snippets_sm100a)
  target_link_libraries(snippets_sm100a PRIVATE dropforge)
  target_compile_options(snippets_sm100a PRIVATE -gencode=arch=compute_100a,code=sm_100a)
endif()
