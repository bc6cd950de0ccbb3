add_library(dropforge STATIC core/check.cpp core/device.cpp core/tensor.cpp)
add_library(dropforge::dropforge ALIAS dropforge)
dropforge_warnings(dropforge)

# Targets in this tree see the private headers too; an installed package has only include/.
target_include_directories(
  dropforge PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                   "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>"
                   "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_include_directories(dropforge SYSTEM PRIVATE "${DROPFORGE_HIGHWAY_DIR}")
target_compile_definitions(dropforge
                           PUBLIC "$<BUILD_INTERFACE:DROPFORGE_CUDA=$<BOOL:${DROPFORGE_CUDA}>>")
target_compile_features(dropforge INTERFACE cxx_std_20)
target_link_libraries(dropforge PRIVATE OpenMP::OpenMP_CXX)

if(DROPFORGE_CUDA)
  # The static runtime finds the driver at run time, so this build loads where there is none.
  target_link_libraries(dropforge PRIVATE CUDA::cudart_static)
endif()

add_subdirectory(webgpu)
add_subdirectory(gdn)
add_subdirectory(gdn/layer)
add_subdirectory(gemm)
add_subdirectory(moe)
add_subdirectory(attention)
add_subdirectory(rowwise)
