# Its own kernels are items, which ../cuda/items.cu has.
target_sources(dropforge PRIVATE args.cpp nsa.cpp plan.cpp)
