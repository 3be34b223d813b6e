// The PTX instructions that tensor_core.cu uses. The tests define the same functions for a CPU.

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

#define KERNEL(threads, min_blocks) extern "C" __global__ void __launch_bounds__(threads, min_blocks)
#define GRID_CONSTANT __grid_constant__
#define SHARED __shared__ __align__(16)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INLINE __device__ __forceinline__

#define BINARY_INSTRUCTION(name, opcode)                    \
  INLINE u32 name(u32 a, u32 b) {                           \
    u32 d;                                                  \
    asm(opcode " %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b)); \
    return d;                                               \
  }
#define TERNARY_INSTRUCTION(name, opcode)                                \
  INLINE u32 name(u32 a, u32 b, u32 c) {                                 \
    u32 d;                                                               \
    asm(opcode " %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c)); \
    return d;                                                            \
  }

BINARY_INSTRUCTION(multiply_half2, "mul.rn.f16x2")
BINARY_INSTRUCTION(max_half2, "max.NaN.f16x2")
BINARY_INSTRUCTION(compare_not_equal_half2, "set.ne.u32.f16x2")
TERNARY_INSTRUCTION(fma_half2, "fma.rn.f16x2")
TERNARY_INSTRUCTION(permute_bytes, "prmt.b32")
#if __CUDA_ARCH__ >= 860
BINARY_INSTRUCTION(clamp_half2, "min.NaN.xorsign.abs.f16x2")
#else
BINARY_INSTRUCTION(min_half2, "min.NaN.f16x2")
INLINE u32 clamp_half2(u32 a, u32 limit) { return max_half2(min_half2(a, limit), limit ^ 0x80008000u); }
#endif

INLINE u32 abs_half2(u32 a) {
  u32 d;
  asm("abs.f16x2 %0, %1;" : "=r"(d) : "r"(a));
  return d;
}
INLINE u32 pack_half2(float low, float high) {
  u32 d;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}
INLINE float get_low(u32 a) {
  float d;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(d) : "r"(a));
  return d;
}
INLINE float get_high(u32 a) {
  float d;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h;}" : "=f"(d) : "r"(a));
  return d;
}

// d += [left right] * b, where `left` and `right` are 16x8 blocks and `b` is 16x8.
INLINE void mma_float16(u32 (&d)[2], const u32 (&left)[2], const u32 (&right)[2], const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
      : "+r"(d[0]), "+r"(d[1])
      : "r"(left[0]), "r"(left[1]), "r"(right[0]), "r"(right[1]), "r"(b[0]), "r"(b[1]));
}
INLINE void mma_float32(float (&d)[4], const u32 (&left)[2], const u32 (&right)[2], const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(left[0]), "r"(left[1]), "r"(right[0]), "r"(right[1]), "r"(b[0]), "r"(b[1]));
}

// A predicated store; the compiler would emit a branch.
INLINE void store_if(bool valid, u16* target, u32 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2;}"
               :: "r"((u32)valid), "l"(target), "r"(value));
}

// Copies 16 bytes to shared memory, or writes zeros without reading `source` if `valid` is false.
INLINE void copy_async(u32* target, const u16* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :: "r"((u32)__cvta_generic_to_shared(target)), "l"(source), "r"(valid ? 16 : 0) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

INLINE void sync_warp() { __syncwarp(); }
INLINE bool any_in_warp(bool value) { return __any_sync(~0u, value); }
