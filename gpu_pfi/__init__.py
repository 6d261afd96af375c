"""Fast permutation feature importance, on CUDA and on the CPU."""
