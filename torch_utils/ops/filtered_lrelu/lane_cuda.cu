// The lane kernel on a GPU: a lane is a thread.

#include "scalar.h"

#define NO_UNROLL _Pragma("unroll 1")
#define UNROLL_COLUMNS UNROLL
#define LAMBDA(...) [&](__VA_ARGS__) __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(condition, 0)

constexpr bool TRIMS_COLUMNS = false;  // The threads of a warp may be on different strips.

INLINE Value clear_sign(Value value) { return fabsf(value); }
INLINE Value get_max(Value a, Value b) { return fmaxf(a, b); }
INLINE bool is_negative(Bits word, int column) { return word & 0x80000000u >> 2 * column; }
INLINE bool is_any_set(bool condition) { return condition; }

INLINE Bits load(const unsigned* address) { return *address; }
INLINE void store(unsigned* address, Bits bits) { *address = bits; }

// Other warps hide the memory latency.
INLINE void prefetch_below(const void*, int) {}

// The last ROWS rows, newest first. Registers cannot be indexed at run time, so advancing moves the data.
template <int ROWS, int COLUMNS> struct RingBuffer {
  Value values[ROWS][COLUMNS] = {};

  INLINE Value* operator[](int k) { return values[k]; }
  INLINE void advance() {
    UNROLL for (int k = ROWS - 1; k > 0; k--)
      UNROLL for (int i = 0; i < COLUMNS; i++) values[k][i] = values[k - 1][i];
  }
};

#include "lane.h"

// Threads run over channels first, so that a warp accesses adjacent addresses. Blocks run over
// (sample, tile, part of the tile's row of lanes), all on the grid's first axis, as only that one is unbounded.
extern "C" __global__ void __launch_bounds__(BLOCK) ENTRY(const __grid_constant__ Args args) {
  const unsigned lanes = args.strips * args.channels, blocks = (lanes + BLOCK - 1) / BLOCK;
  const unsigned band = blockIdx.x / blocks, lane = blockIdx.x % blocks * BLOCK + threadIdx.x;
  if (lane < lanes)
    compute_tile(args, Tile(args, band / args.tiles, band % args.tiles, lane / args.channels, lane % args.channels));
}
