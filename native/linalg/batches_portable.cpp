// batches.h for any processor.
#include "linalg/batches_prelude.h"

namespace tapeflow::linalg {
namespace {
#ifdef __aarch64__
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif
#include "linalg/batches.h"
}  // namespace

bool run_portable(const Problem& problem) { return run(problem); }

}  // namespace tapeflow::linalg
