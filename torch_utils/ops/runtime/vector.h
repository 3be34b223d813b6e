// Vectors as wide as this processor's, in GCC's and Clang's vector extensions.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 128")
#define ZERO (-Value{})  // Adding to minus zero changes nothing, so the compiler may drop the addition.

#if defined(SCALAR)
constexpr int LANES = 1;
#elif defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#define VECTOR(type) __attribute__((vector_size(LANES * sizeof(type)))) type
typedef VECTOR(float) Value;
typedef VECTOR(unsigned) Bits;
typedef VECTOR(int) Mask;

template <class Vector> INLINE Vector read(const void* address) {
  Vector vector;
  __builtin_memcpy(&vector, address, sizeof vector);
  return vector;
}
template <class Vector> INLINE void write(void* address, Vector vector) {
  __builtin_memcpy(address, &vector, sizeof vector);
}

INLINE Value load(const float* address) { return read<Value>(address); }
INLINE void store(float* address, Value value) { write(address, value); }
INLINE Bits as_bits(Value value) { return (Bits)value; }

// The type of images in memory.
#if defined(FLOAT16)
using Stored = _Float16;
typedef VECTOR(Stored) Halves;
INLINE Value load(const Stored* address) { return __builtin_convertvector(read<Halves>(address), Value); }
INLINE void store(Stored* address, Value value) { write(address, __builtin_convertvector(value, Halves)); }
#elif defined(BFLOAT16)
using Stored = unsigned short;
typedef VECTOR(Stored) Halves;
INLINE Value load(const Stored* address) { return (Value)(__builtin_convertvector(read<Halves>(address), Bits) << 16); }
INLINE void store(Stored* address, Value value) {
  const Bits bits = as_bits(value), nearest_even = (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
  write(address, __builtin_convertvector(value == value ? nearest_even : Bits{} + 0x7FC0u, Halves));
}
#else
using Stored = float;
#endif
