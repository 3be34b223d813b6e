// The streaming kernels on a CPU: a task is one row of the grid.

#include "vector.h"

namespace {
#include "stream.h"
}

// Needs at least LANES channels. Where they do not divide, the last vector overlaps the one before it.
extern "C" void stream(const void* packed, int threads) {
  const Args shared = read<Args>(packed);
  const Grid grid = shared.grid;
  const bool small = Index(grid.batch) * grid.rows * grid.columns * grid.channels < 1 << 12;
#pragma omp parallel num_threads(threads) if (!small)
  {
    const Args args = shared;  // A copy that the stores cannot alias.
    const Constants constants(args);
#pragma omp for schedule(static)
    for (Index task = 0; task < Index(grid.batch) * grid.rows; task++) {
      const int sample = task / grid.rows, row = task % grid.rows;
      for (int column = 0; column < grid.columns; column++)
        for (int start = 0; start < grid.channels; start += LANES)
          compute_lane(args, constants, sample, row, column,
                       start + LANES > grid.channels ? grid.channels - LANES : start);
    }
  }
}
