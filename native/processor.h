// What the native code assumes of processors. The module is built for the oldest of its family, and
// code that gains from wider vectors is compiled again for each width that is listed here.
#pragma once

// The features that code for vectors of 32 and of 64 bytes may use, as compilers name them.
#define TAPEFLOW_AVX2 "avx2,fma"
#define TAPEFLOW_AVX512 "avx2,fma,avx512f,avx512dq,avx512vl"

namespace tapeflow {

// The widest vectors that have code here and that this processor runs, of at most so many bytes.
inline int usable_vector_bytes([[maybe_unused]] int most) {
#ifdef __x86_64__
  if (most < 32 || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 16;
  bool wide = most >= 64 && __builtin_cpu_supports("avx512f") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? 64 : 32;
#else
  return 16;
#endif
}

// Tells the processor that this thread is spinning.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A worker calls this between taking a job and running its kernels, which another thread may just
// have loaded. On Arm, atomics order data but not the fetching of instructions, and a worker that
// was spinning has made no system call that would.
inline void see_new_code() {
#ifdef __aarch64__
  asm volatile("isb" ::: "memory");
#endif
}

}  // namespace tapeflow
