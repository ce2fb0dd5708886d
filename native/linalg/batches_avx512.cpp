// batches.h for processors with AVX-512.
#include "linalg/batches_prelude.h"

#ifdef __x86_64__
namespace tapeflow::linalg {

TAPEFLOW_BEGIN_TARGET(TAPEFLOW_AVX512)
namespace {
constexpr int kVectorBytes = 64, kRegisters = 32;
#include "linalg/batches.h"
}  // namespace
TAPEFLOW_END_TARGET

bool run_avx512(const Problem& problem) { return run(problem); }

}  // namespace tapeflow::linalg
#endif
