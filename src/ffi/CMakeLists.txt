# The Python package's library. It links to neither Python nor PyTorch.

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
                OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

add_library(dropforge_ffi MODULE attention.cpp call.cpp dense.cpp gdn.cpp gdn_layer.cpp gemm.cpp
                                 grouped.cpp moe.cpp operands.cpp packing.cpp rowwise.cpp
                                 shortcut.cpp sparse.cpp)
dropforge_warnings(dropforge_ffi)
target_link_libraries(dropforge_ffi PRIVATE dropforge tvm_ffi::header tvm_ffi::shared)
# Only the exports are visible, so the CUDA runtime inside stays apart from PyTorch's.
set_target_properties(dropforge_ffi PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_options(dropforge_ffi PRIVATE LINKER:--exclude-libs,ALL)

# The wheel is this component and python/dropforge.
install(TARGETS dropforge_ffi DESTINATION dropforge COMPONENT python EXCLUDE_FROM_ALL)
if(SKBUILD)
  install(PROGRAMS "$<TARGET_FILE:dropforge_cli>" DESTINATION "${SKBUILD_SCRIPTS_DIR}"
          COMPONENT python EXCLUDE_FROM_ALL)
endif()
