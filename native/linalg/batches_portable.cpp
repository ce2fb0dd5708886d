// batches.h for any processor.
#include "linalg/batches_prelude.h"

namespace tapeflow::linalg {
namespace {
constexpr int kVectorBytes = 16;
#include "linalg/batches.h"
}  // namespace

bool run_portable(const Problem& problem) { return run(problem); }

}  // namespace tapeflow::linalg
