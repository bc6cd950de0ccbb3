find_package(CLI11 2.1 QUIET)
if(NOT CLI11_FOUND)
  FetchContent_Declare(
    cli11
    GIT_REPOSITORY https://github.com/CLIUtils/CLI11.git
    GIT_TAG v2.4.2
    GIT_SHALLOW ON
    SYSTEM)
  FetchContent_MakeAvailable(cli11)
endif()

add_executable(dropforge_cli bench.cpp dataset.cpp info.cpp main.cpp report.cpp validate.cpp
                             wiki.cpp)
dropforge_warnings(dropforge_cli)
set_target_properties(dropforge_cli PROPERTIES OUTPUT_NAME dropforge RUNTIME_OUTPUT_DIRECTORY
                                                                     "${PROJECT_BINARY_DIR}")
target_link_libraries(dropforge_cli PRIVATE dropforge_bench dropforge_report dropforge_wiki_carried
                                            CLI11::CLI11)
install(TARGETS dropforge_cli RUNTIME COMPONENT program)
