// Shared by the streaming kernels. The platform header defines Value and Stored, and streaming.py the constants.
//
// A job's header defines `Args`, which starts with a Grid; `Constants`, which a lane reads once; and
// `compute_lane`. A lane has PACK * LANES adjacent channels: one vector on a CPU, or one wide load on a GPU.

using Index = long long;  // Tensors may hold more than 2^31 elements.

struct Grid {
  int batch, rows, columns, channels;
};

// Copied whole, for one wide load or store. A CPU's vector is wide already, and must not go through memory.
struct alignas(sizeof(Stored) * PACK) Pack {
  Stored stored[PACK];
};

INLINE void load_pack(const Stored* address, Value* values) {
  const Pack pack = PACK > 1 ? read<Pack>(address) : Pack{};
  UNROLL for (int k = 0; k < PACK; k++) values[k] = load(PACK > 1 ? pack.stored + k : address);
}

INLINE void store_pack(Stored* address, const Value* values) {
  Pack pack;
  UNROLL for (int k = 0; k < PACK; k++) store(PACK > 1 ? pack.stored + k : address, values[k]);
  if (PACK > 1) write(address, pack);
}

template <class T> INLINE T get_magnitude(T value) { return value < 0 ? -value : value; }

#define STRINGIFY(name) #name
#define HEADER(name) STRINGIFY(name.h)
#include HEADER(JOB)
