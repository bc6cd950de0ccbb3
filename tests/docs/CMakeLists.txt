# The C++ block of each docs/PAGE.md becomes PAGE.md.inc, for docs_test.cpp to include.
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/docs/*.md")
foreach(page IN LISTS pages)
  file(READ "${page}" text)
  if(text MATCHES "```cpp\n([^`]*)```")
    cmake_path(GET page FILENAME name)
    file(CONFIGURE OUTPUT "${name}.inc" CONTENT "@CMAKE_MATCH_1@" @ONLY)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${page}")
  endif()
endforeach()

dropforge_test(docs_test docs_test.cpp)
target_include_directories(docs_test PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
