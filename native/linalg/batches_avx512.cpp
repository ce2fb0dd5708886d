// batches.h for processors with AVX-512.
#include "linalg/batches_prelude.h"

#ifdef __x86_64__
namespace tapeflow::linalg {

TAPEFLOW_BEGIN_TARGET("avx2,fma,avx512f,avx512dq,avx512vl")
namespace {
constexpr int kVectorBytes = 64, kRegisters = 32;
#include "linalg/batches.h"
}  // namespace
TAPEFLOW_END_TARGET

bool run_avx512(const Problem& problem) { return run(problem); }

}  // namespace tapeflow::linalg
#endif
