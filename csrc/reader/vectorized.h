// Marks a function whose loops should use the widest vectors that the processor has.
//
// Such a function must not throw or allocate, because GCC may end the process instead of passing the exception on.
#pragma once

// x86-64 can compare and multiply 64-bit integers in vectors only with these extensions, so such loops are built
// for AVX-512, for AVX2 and for neither. The loader picks one.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define NCCL_PROF_VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define NCCL_PROF_VECTORIZED
#endif
