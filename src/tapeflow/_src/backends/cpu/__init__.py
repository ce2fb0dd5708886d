"""The CPU back end: kernels emitted through LLVM, which the native executor runs."""
