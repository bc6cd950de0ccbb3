target_sources(dropforge PRIVATE operands.cpp)
