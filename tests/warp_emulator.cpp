// Runs tensor_core.cu on a CPU, in place of warp.h. The 32 lanes of a warp are coroutines, which switch at each
// warp-wide instruction.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using std::min;

#define KERNEL(threads, min_blocks) static void
#define GRID_CONSTANT
#define SHARED alignas(16) static
#define INLINE
#define UNROLL
#define NO_UNROLL

struct Index {
  int x;
};
static Index threadIdx, blockIdx;
static ucontext_t scheduler, contexts[32];

static int get_lane() { return threadIdx.x; }
static void sync_warp() { swapcontext(&contexts[get_lane()], &scheduler); }

// A GPU faults on a misaligned access.
static void check_alignment(const void* address, int size) {
  if (uintptr_t(address) % size) abort();
}

static float get_low(u32 a) { return __builtin_bit_cast(_Float16, u16(a)); }
static float get_high(u32 a) { return get_low(a >> 16); }
static u32 pack_half2(float low, float high) {
  return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high))) << 16;
}
template <class Function> static u32 map_half2(Function function, u32 a, u32 b, u32 c = 0) {
  return pack_half2(function(get_low(a), get_low(b), get_low(c)), function(get_high(a), get_high(b), get_high(c)));
}
static u32 abs_half2(u32 a) { return a & 0x7FFF7FFFu; }
static u32 fma_half2(u32 a, u32 b, u32 c) {
  return map_half2([](float a, float b, float c) { return a * b + c; }, a, b, c);
}
static u32 multiply_half2(u32 a, u32 b) { return map_half2([](float a, float b, float) { return a * b; }, a, b); }
static u32 max_half2(u32 a, u32 b) {
  return map_half2([](float a, float b, float) { return b != b || a < b ? b : a; }, a, b);
}
static u32 clamp_half2(u32 a, u32 b) {
  return map_half2([](float a, float b, float) { return std::clamp(a, -b, b); }, a, b);
}
static u32 compare_not_equal_half2(u32 a, u32 b) {
  const auto is_unequal = [](float a, float b) { return a < b || a > b; };
  return (is_unequal(get_low(a), get_low(b)) ? 0xFFFFu : 0) | (is_unequal(get_high(a), get_high(b)) ? 0xFFFF0000u : 0);
}

static u32 permute_bytes(u32 a, u32 b, u32 selector) {
  u32 d = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const u32 byte = (selector & 4 ? b : a) >> (selector & 3) * 8 & 0xFF;
    d |= (selector & 8 ? (byte & 0x80 ? 0xFF : 0) : byte) << i * 8;
  }
  return d;
}

// Consecutive warp-wide instructions alternate between two buffers, so that each needs one switch.
static int get_buffer_index() {
  static int counts[32];
  return counts[get_lane()]++ % 2;
}

static bool any_in_warp(bool value) {
  static bool buffers[2][32];
  bool* votes = buffers[get_buffer_index()];
  votes[get_lane()] = value;
  sync_warp();
  return std::count(votes, votes + 32, true);
}

// Fragment layouts are those of the PTX manual for mma.m16n8k16 with float16 operands.
static void mma_float32(float (&d)[4], const u32 (&left)[2], const u32 (&right)[2], const u32 (&b)[2]) {
  static struct { float a[16][16], b[16][8]; } buffers[2];
  auto& matrices = buffers[get_buffer_index()];
  const int row = get_lane() / 4, column = get_lane() % 4 * 2;
  for (int i = 0; i < 4; i++) {
    const auto get_element = i % 2 ? get_high : get_low;
    matrices.a[row + i / 2 * 8][column + i % 2] = get_element(left[i / 2]);
    matrices.a[row + i / 2 * 8][column + i % 2 + 8] = get_element(right[i / 2]);
    matrices.b[column + i % 2 + i / 2 * 8][row] = get_element(b[i / 2]);
  }
  sync_warp();
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++) d[i] += matrices.a[row + i / 2 * 8][k] * matrices.b[k][column + i % 2];
}
static void mma_float16(u32 (&d)[2], const u32 (&left)[2], const u32 (&right)[2], const u32 (&b)[2]) {
  float sums[4] = {get_low(d[0]), get_high(d[0]), get_low(d[1]), get_high(d[1])};
  mma_float32(sums, left, right, b);
  d[0] = pack_half2(sums[0], sums[1]), d[1] = pack_half2(sums[2], sums[3]);
}

static void store_if(bool valid, u16* target, u32 value) {
  if (valid) check_alignment(target, 4), memcpy(target, &value, 4);
}

// A copy poisons its target at once and completes as late as the instruction allows, so a missing wait fails a test.
struct Copy {
  u32* target;
  const u16* source;
};
static std::vector<Copy> open_copies[32];
static std::deque<std::vector<Copy>> committed_copies[32];

static void copy_async(u32* target, const u16* source, bool valid) {
  check_alignment(target, 16), check_alignment(source, 16);
  memset(target, 0xFF, 16);
  open_copies[get_lane()].push_back({target, valid ? source : nullptr});
}
static void commit_copies() { committed_copies[get_lane()].push_back(std::move(open_copies[get_lane()])); }
template <int PENDING> void wait_for_copies() {
  for (auto& groups = committed_copies[get_lane()]; groups.size() > PENDING; groups.pop_front())
    for (const Copy& copy : groups.front())
      copy.source ? memcpy(copy.target, copy.source, 16) : memset(copy.target, 0, 16);
}

#include "tensor_core.cu"

extern "C" void launch_emulated(const void* packed, int block_count) {
  static char stacks[32][1 << 16];
  static Args args;
  static int finished_count;
  memcpy(&args, packed, sizeof args);
  for (int warp = 0; warp < block_count; warp++) {
    blockIdx.x = warp, finished_count = 0;
    for (int lane = 0; lane < 32; lane++) {
      getcontext(&contexts[lane]);
      contexts[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]}, contexts[lane].uc_link = &scheduler;
      makecontext(&contexts[lane], +[] { ENTRY(args), finished_count++; }, 0);
    }
    for (int lane = 0; finished_count < 32; lane = (lane + 1) % 32)
      threadIdx.x = lane, swapcontext(&scheduler, &contexts[lane]);
  }
}
