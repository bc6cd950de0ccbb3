# The tests of the FP4 and FP8 family.
add_subdirectory(convert)
add_subdirectory(multiply)
