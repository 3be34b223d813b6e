// The lane kernel on a CPU: a lane is one element of a vector.

#include "vector.h"

#define NO_UNROLL _Pragma("GCC unroll 1")
#define UNROLL_COLUMNS NO_UNROLL
#define LAMBDA(...) [&](__VA_ARGS__) __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(condition, 0)

constexpr bool TRIMS_COLUMNS = true;

INLINE Value clear_sign(Value value) { return (Value)(as_bits(value) & 0x7FFFFFFFu); }
// For values without a sign, which order like integers.
INLINE Value get_max(Value a, Value b) { return (Value)((Mask)a > (Mask)b ? (Mask)a : (Mask)b); }

INLINE Mask is_negative(Bits word, int column) { return (Mask)(word << 2 * column) < 0; }

INLINE bool is_any_set(Mask mask) {
  int combined = 0;
  for (int lane = 0; lane < LANES; lane++) combined |= mask[lane];
  return combined;
}

INLINE Bits load(const unsigned* address) { return read<Bits>(address); }
INLINE void store(unsigned* address, Bits bits) { write(address, bits); }

// A lane uses one cache line of each pixel, in a stride that the hardware does not predict.
template <class T> INLINE void prefetch_below(const T* address, int stride) {
  __builtin_prefetch((const void*)((__UINTPTR_TYPE__)address + 2 * sizeof(T) * stride), 0, 2);
}

// The last ROWS rows, newest first. Advancing rotates the pointers and copies no data.
template <int ROWS, int COLUMNS> struct RingBuffer {
  Value values[ROWS][COLUMNS] = {};
  Value* rows[ROWS];

  INLINE RingBuffer() {
    UNROLL for (int k = 0; k < ROWS; k++) rows[k] = values[k];
  }
  INLINE Value* operator[](int k) { return rows[k]; }
  INLINE void advance() {
    Value* oldest = rows[ROWS - 1];
    UNROLL for (int k = ROWS - 1; k > 0; k--) rows[k] = rows[k - 1];
    rows[0] = oldest;
  }
};

namespace {
#include "lane.h"
}

// Needs at least LANES channels. Where they do not divide, the last vector overlaps the one before it.
extern "C" void ENTRY(const void* packed, int threads) {
  const Args args = read<Args>(packed);
  const int vectors = (args.channels + LANES - 1) / LANES;
  const Index tasks = Index(args.batch) * args.tiles * args.strips * vectors;
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (Index task = 0; task < tasks; task++) {
    const Index strip_index = task / vectors, band = strip_index / args.strips;
    const int channel = get_min(task % vectors * LANES, args.channels - LANES);
    compute_tile(args, Tile(args, band / args.tiles, band % args.tiles, strip_index % args.strips, channel));
  }
}
