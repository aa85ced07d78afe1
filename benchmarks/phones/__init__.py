"""What Mesa's Adreno and Mali compilers make of the kernels: static counts, never a speed."""
