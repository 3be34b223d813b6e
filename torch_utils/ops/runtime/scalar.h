// A GPU thread's counterpart of vector.h. NVRTC compiles this without any header of the toolkit.

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ZERO (-0.0f)  // Adding to minus zero changes nothing, so the compiler may drop the addition.

constexpr int LANES = 1;
using Value = float;
using Bits = unsigned;

template <class Aligned> INLINE Aligned read(const void* address) { return *(const Aligned*)address; }
template <class Aligned> INLINE void write(void* address, Aligned value) { *(Aligned*)address = value; }

INLINE Value load(const float* address) { return *address; }
INLINE void store(float* address, Value value) { *address = value; }
INLINE Bits as_bits(Value value) { return __float_as_uint(value); }

// The type of images in memory.
#if defined(FLOAT16)
using Stored = unsigned short;
INLINE Value load(const Stored* address) {
  Value value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(*address));
  return value;
}
INLINE void store(Stored* address, Value value) {
  Stored half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  *address = half;
}
#elif defined(BFLOAT16)
using Stored = unsigned short;  // sm_75 has no instruction for this type.
INLINE Value load(const Stored* address) { return __uint_as_float(Bits(*address) << 16); }
INLINE void store(Stored* address, Value value) {
  const Bits bits = as_bits(value), nearest_even = (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
  *address = value == value ? nearest_even : 0x7FC0u;
}
#else
using Stored = float;
#endif
