// The streaming kernels on a GPU: a lane is a thread. Threads run over channels first, then along rows.

#include "scalar.h"

#include "stream.h"

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS) ENTRY(const __grid_constant__ Args args) {
  const unsigned packs = args.grid.channels / PACK, columns = args.grid.columns, rows = args.grid.rows;
  const unsigned thread = blockIdx.x * BLOCK + threadIdx.x, cell = thread / packs, band = cell / columns;
  if (band / rows < unsigned(args.grid.batch))
    compute_lane(args, Constants(args), band / rows, band % rows, cell % columns, thread % packs * PACK);
}
