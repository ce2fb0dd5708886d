// batches.h for processors with AVX2.
#include "linalg/batches_prelude.h"

#ifdef __x86_64__
namespace tapeflow::linalg {

TAPEFLOW_BEGIN_TARGET(TAPEFLOW_AVX2)
namespace {
constexpr int kVectorBytes = 32, kRegisters = 16;
#include "linalg/batches.h"
}  // namespace
TAPEFLOW_END_TARGET

bool run_avx2(const Problem& problem) { return run(problem); }

}  // namespace tapeflow::linalg
#endif
