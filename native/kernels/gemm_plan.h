// Choosing how a batch of matrix products, C = A B, is blocked. The plan follows from the extents
// and strides alone, and is made here so that a new size needs no Python.
#pragma once

#include "python.h"

namespace tapeflow {

enum Operand { kA, kB, kC };

struct Axis {
  int64_t extent, strides[3];
};

using AxisList = std::vector<Axis, PythonAllocator<Axis>>;

// The rows and vectors of a tile whose sums fit in the registers beside its operands.
struct TileShape {
  int64_t rows, vectors;
};

constexpr int kTileShapes = 4, kMostVectors = 4;

// Packed by backends/cpu/gemm.py. compiler/schedule/cost_model.py explains the costs.
struct GemmMachine {
  int64_t item, lanes, threaded;
  // Vectors lie along an axis that all three matrices have, so A is loaded and not broadcast.
  int64_t lanewise;
  int64_t narrow_b;  // The second operand is B, and has 16-bit elements, which packing widens.
  int64_t paired;  // Both have 16-bit elements, and a tile takes two along the summed axis at once.
  TileShape shapes[kTileShapes];
  int64_t first_cache, core_cache, long_stride, parallel_work;
  double gemm_load, gemm_latency, gemm_fetch, gemm_row, gemm_task, gemm_part;
  double a_in_place, a_strided, b_in_place, b_packed, b_transposed, b_widened, c_copied,
      c_scattered;
};

struct Blocking {
  int64_t tile_rows, width;
  int64_t rows, columns, depth;  // Of a block.
  int64_t task_rows, task_columns;
  int64_t task_depth;  // If this is not the whole sum, then C is dense, and there is only one.
  int64_t kept_rows;   // If not 0, so many rows of A stay packed for all the columns of a task.
  bool packs_a, packs_b;
  bool streams_b;  // Whether blocks are shallow, so that B is read along its rows.
  bool direct_c;   // Whether tiles write straight into C, and not into a scratch block.
  bool turns_c;    // Whether that block is transposed, because C is contiguous along the rows of A.
  bool parallel;
};

struct GemmPlan {
  bool swapped;  // Whether the second operand is A, whose elements are broadcast.
  AxisList batch, m, n, k;
  int shape;                            // Which of the machine's.
  int64_t whole_vectors, edge_vectors;  // In the kernels for whole panels, and for the last one.
  int64_t lanes;
  bool lanewise, narrow_b, paired;  // As in the machine.
  Blocking blocking;
};

// `axes` is a flat sequence, with the extent of each axis and its strides in the two operands and
// the result. `machine` is the bytes of a GemmMachine.
GemmPlan plan_gemm(PyObject* axes, PyObject* machine);

inline int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }

}  // namespace tapeflow
