// The filtered leaky ReLU for channels-last float16 tensors. Horizontal filters run on tensor cores as banded matrix
// products; vertical filters run in registers. Requires sm_80 or newer, and six taps per unit of each factor.
//
// A warp owns 16 channels of a column strip and iterates over the rows of one segment. A block is 16 channels by 8
// columns: two half2 registers per lane, in the layout that mma.m16n8k16 both reads (A) and writes (D). A filter is a
// sum of UP_RANK or DOWN_RANK separable terms. The backward pass is the same computation with the filters swapped.
//
// tensor_core.py defines UP, DOWN, UP_RANK, DOWN_RANK, OUTPUT_BLOCKS, ROW_PHASE, SIGN_PHASE, MODE, MIN_BLOCKS, ENTRY.

#ifdef __CUDACC__
#include "warp.h"
#endif

enum Mode { INFER, RECORD, BACKWARD };

constexpr int SPAN = 6;    // Taps per unit of a factor.
constexpr int STAGES = 4;  // Input rows in shared memory.
constexpr int PERIOD = 4;  // Fine (upsampled) rows after which the pattern of taps and sign bits repeats.
constexpr int OWNED_BLOCKS = DOWN * OUTPUT_BLOCKS;  // Fine blocks that the next strip does not compute too.
constexpr int FINE_BLOCKS = OWNED_BLOCKS + (DOWN == 2 ? 2 : 3);
constexpr int INPUT_BLOCKS = (FINE_BLOCKS - 1) / UP + 2;
constexpr int ROW_WORDS = INPUT_BLOCKS * 64, ROW_CHUNKS = INPUT_BLOCKS * 16;  // A chunk is 16 bytes.
constexpr int INPUT_COUNT = MODE == BACKWARD ? 2 : 1;

// A lane's four values of an output block: two adjacent columns of one channel, then of the next.
struct FloatSums {
  using Tap = float;
  float values[4];

  INLINE void add_product(const u32 (&left)[2], const u32 (&right)[2], const u32 (&b)[2]) {
    mma_float32(values, left, right, b);
  }
  INLINE void add_scaled(const FloatSums& row, Tap tap) {
    UNROLL for (int i = 0; i < 4; i++) values[i] = fmaf(row.values[i], tap, values[i]);
  }
  INLINE float get_value(int i) const { return values[i]; }
};

// Half the registers and instructions. Their rounding would reduce equivariance in a forward pass.
struct HalfSums {
  using Tap = u32;
  u32 values[2];

  INLINE void add_product(const u32 (&left)[2], const u32 (&right)[2], const u32 (&b)[2]) {
    mma_float16(values, left, right, b);
  }
  INLINE void add_scaled(const HalfSums& row, Tap tap) {
    UNROLL for (int i = 0; i < 2; i++) values[i] = fma_half2(row.values[i], tap, values[i]);
  }
  INLINE float get_value(int i) const { return i % 2 ? get_high(values[i / 2]) : get_low(values[i / 2]); }
};

template <Mode> struct SumsOf : FloatSums {};
template <> struct SumsOf<BACKWARD> : HalfSums {};
using Sums = SumsOf<MODE>;

// Images are [batch, height, width, channels]. tensor_core.py packs this struct field by field.
struct Args {
  const u16* input;
  const u16* forward_output;  // BACKWARD: y.
  u16* output;
  // [batch, channel groups, sign_rows, sign_blocks, 32 lanes]. Byte 2 * column + channel of a word is for one of
  // the lane's four values in a block. It has two bits (1 if negative, plus 2 if clamped) for each of four fine rows.
  u32* signs;
  const u32* fragments;              // B operands: [UP_RANK][UP][2][32], then [DOWN_RANK][DOWN][2][32].
  const float *scale, *bias, *post;  // [batch, channels], [channels], [batch, channels]
  float* sums;                       // BACKWARD: [segments * strips * 4, 3, batch, channels], as in lane.h.
  int batch, channels, input_height, input_width, output_height, output_width, scale_stride, post_stride;
  int strips, segments, segment_rows, sign_rows, sign_blocks;
  int input_x, fine_x, output_x, input_y, fine_y, output_y;  // Origins of strip 0 and segment 0.
  u32 abs_weight, clamp;  // half2. The leaky ReLU is proportional to u + abs_weight * |u|.
  float input_gain, output_gain, clamp_gain;
  u32 up_taps[UP_RANK][SPAN * UP];  // half2
  Sums::Tap down_taps[DOWN_RANK][SPAN * DOWN];
};

// A thread block is one warp, so that the compiler keeps its indices in uniform registers.
KERNEL(32, MIN_BLOCKS) ENTRY(const GRID_CONSTANT Args args) {
  SHARED u32 staging[INPUT_COUNT][STAGES][ROW_WORDS];
  const int lane = threadIdx.x % 32, pair = lane / 4, quad = lane % 4;
  const int channels = args.channels, group_count = (channels + 15) / 16;
  const int task = blockIdx.x, group = task % group_count, strip = task / group_count % args.strips;
  const int band = task / group_count / args.strips, segment = band % args.segments, sample = band / args.segments;

  // Adjacent strips and segments overlap on the fine grid; the first owns the overlap only at the image's edge.
  const bool last_strip = strip == args.strips - 1, last_segment = segment == args.segments - 1;
  const int channel = group * 16 + pair * 2;  // Fragment rows `pair` and `pair + 8` are this channel and the next.
  const bool channel_valid = channel < channels;
  const int first_row = segment * args.segment_rows, output_y = args.output_y + first_row;
  const int row_count = min(args.segment_rows, args.output_height - output_y);
  const int input_x = args.input_x + strip * (8 * OWNED_BLOCKS / UP), input_y = args.input_y + first_row * DOWN / UP;
  const int output_x = args.output_x + strip * 8 * OUTPUT_BLOCKS + quad * 2;
  const int sign_block = args.fine_x / 8 + strip * OWNED_BLOCKS, fine_y = args.fine_y + first_row * DOWN;

  u32 up_fragments[UP_RANK][UP][2], down_fragments[DOWN_RANK][DOWN][2];
  UNROLL for (int i = 0; i < UP_RANK * UP * 2; i++)
    up_fragments[i / 2 / UP][i / 2 % UP][i % 2] = args.fragments[i * 32 + lane];
  UNROLL for (int i = 0; i < DOWN_RANK * DOWN * 2; i++)
    down_fragments[i / 2 / DOWN][i / 2 % DOWN][i % 2] = args.fragments[(UP_RANK * UP * 2 + i) * 32 + lane];

  u32 input_scale[2], bias[2];
  float output_scale[2];
  UNROLL for (int half = 0; half < 2; half++) {
    const int index = channel_valid ? channel + half : 0;
    const float scale = args.scale[(i64)sample * args.scale_stride + index];
    const float post = args.post[(i64)sample * args.post_stride + index], offset = args.bias[index] * args.input_gain;
    input_scale[half] = pack_half2(scale * args.input_gain, scale * args.input_gain);
    bias[half] = pack_half2(offset, offset);
    // The backward pass is linear, so both scales apply to its output, in float32.
    output_scale[half] = post * args.output_gain * (MODE == BACKWARD ? scale : 1.f);
  }

  // Element k of an input block is column k / 2 + 4 * (k % 2), which avoids shared-memory bank conflicts.
  u32 column_mask[INPUT_BLOCKS];
  UNROLL for (int block = 0; block < INPUT_BLOCKS; block++) {
    const u32 x = input_x + block * 8 + quad, width = args.input_width;
    column_mask[block] = (x < width ? 0xFFFFu : 0) | (x + 4 < width ? 0xFFFF0000u : 0);
  }
  const int copy_channel = group * 16 + lane % 2 * 8, copy_x = input_x + lane / 2;
  const i64 input_pitch = (i64)args.input_width * channels;
  i64 copy_offset = ((i64)sample * args.input_height + input_y) * input_pitch + (i64)copy_x * channels + copy_channel;
  auto prefetch_row = [&](int index) {
    const bool row_valid = (u32)(input_y + index) < (u32)args.input_height && copy_channel < channels;
    UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; chunk += 32) {
      if (chunk + 32 > ROW_CHUNKS && chunk + lane >= ROW_CHUNKS) continue;
      const bool valid = row_valid && (u32)(copy_x + chunk / 2) < (u32)args.input_width;
      const i64 offset = copy_offset + chunk / 2 * channels;
      u32* target = &staging[0][index % STAGES][(chunk + lane) * 4];
      copy_async(target, args.input + offset, valid);
      if (MODE == BACKWARD) copy_async(target + STAGES * ROW_WORDS, args.forward_output + offset, valid);
    }
    commit_copies();
    copy_offset += input_pitch;
  };

  u32 window[SPAN][INPUT_BLOCKS][2] = {};  // The last input rows, oldest first.
  float output_sum[2] = {}, product_sum[2] = {}, clamped_sum[2] = {};
  int input_index = 0;
  auto load_row = [&] {
    wait_for_copies<STAGES - 2>();
    sync_warp();
    prefetch_row(input_index + STAGES - 1);
    const u32* row = staging[0][input_index % STAGES] + quad * 8 + pair;
    const u32 row_mask = (u32)(input_y + input_index) < (u32)args.input_height ? ~0u : 0;
    const bool row_owned = last_segment || input_index < args.segment_rows * DOWN / UP;
    UNROLL for (int block = 0; block < INPUT_BLOCKS; block++) {
      const u32 left = row[block * 64], right = row[block * 64 + 32];
      UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int tap = 0; tap < SPAN - 1; tap++) window[tap][block][half] = window[tap + 1][block][half];
        const u32 value = permute_bytes(left, right, half ? 0x7632 : 0x5410);
        const u32 offset = bias[half] & column_mask[block] & row_mask;
        window[SPAN - 1][block][half] = MODE == BACKWARD ? value : fma_half2(value, input_scale[half], offset);
      }
    }
    // sum(dy * y) is the diagonal of the matrix dy * y^T, and is valid in the lanes with quad == pair / 2.
    auto add_products = [&](int start, int stop) {
      UNROLL for (int half = 0; half < 2; half++) {
        float products[4] = {};
        UNROLL for (int block = start; block < stop; block += 2) {
          const int next = min(block + 1, stop - 1);
          const u32 *first = row + STAGES * ROW_WORDS + block * 64, *second = row + STAGES * ROW_WORDS + next * 64;
          const u32 selector = half ? 0x7632 : 0x5410;
          const u32 y[2] = {permute_bytes(first[0], first[32], selector),
                            next > block ? permute_bytes(second[0], second[32], selector) : 0};
          mma_float32(products, window[SPAN - 1][block], window[SPAN - 1][next], y);
        }
        product_sum[half] += pair % 2 ? products[2 * half + 1] : products[2 * half];
      }
    };
    if (MODE == BACKWARD && row_owned) add_products(0, OWNED_BLOCKS / UP);
    if (MODE == BACKWARD && row_owned && last_strip) add_products(OWNED_BLOCKS / UP, INPUT_BLOCKS);
    input_index++;
  };

  u32 signs[FINE_BLOCKS] = {}, next_signs[FINE_BLOCKS] = {};
  bool any_clamped = false;
  const i64 first_sign_row = ((i64)sample * group_count + group) * args.sign_rows;
  u32* const sign_origin = args.signs + (first_sign_row * args.sign_blocks + sign_block) * 32 + lane;
  // Outside the recorded area the gradient is zero, so any sign word is valid there.
  auto get_sign_row = [&](int word_row) {
    return sign_origin + min((u32)word_row, (u32)args.sign_rows - 1) * args.sign_blocks * 32;
  };
  auto has_signs = [&](int block) { return (u32)(sign_block + block) < (u32)args.sign_blocks; };
  auto load_signs = [&](int next_word_row) {
    u32 combined = 0;
    const u32* source = get_sign_row(next_word_row);
    UNROLL for (int block = 0; block < FINE_BLOCKS; block++) {
      combined |= signs[block] = next_signs[block];
      if (has_signs(block)) next_signs[block] = source[block * 32];
    }
    any_clamped = any_in_warp(combined & 0xAAAAAAAAu);
  };

  UNROLL for (int index = 0; index < STAGES - 1; index++) prefetch_row(index);
  if (MODE == BACKWARD) {
    load_signs(fine_y >> 2);
    if (SIGN_PHASE) load_signs((fine_y >> 2) + 1);
  }
  NO_UNROLL for (int index = 0; index < SPAN - (ROW_PHASE == 0); index++) load_row();

  Sums accumulators[SPAN][OUTPUT_BLOCKS] = {};  // Partial output rows, newest first.
  const int fine_row_count = ((row_count + SPAN - 1) * DOWN + 3) / 4 * 4;
  NO_UNROLL for (int step = 0; step < fine_row_count; step += PERIOD) {
    UNROLL for (int substep = 0; substep < PERIOD; substep++) {
      const int up_phase = (substep + ROW_PHASE) % UP, down_phase = substep % DOWN;
      const int fine_index = step + substep, fine_row = fine_y + fine_index;
      const int sign_shift = (substep + SIGN_PHASE) % 4 * 2;
      const bool row_owned = last_segment || fine_index < args.segment_rows * DOWN;
      if (up_phase == 0) load_row();
      if (MODE == BACKWARD && sign_shift == 0) load_signs((fine_row >> 2) + 1);

      u32 fine[DOWN * (OUTPUT_BLOCKS + 1)][2] = {};
      UNROLL for (int rank = 0; rank < UP_RANK; rank++) {
        const u32* taps = args.up_taps[rank] + UP - 1 - up_phase;
        u32 column[INPUT_BLOCKS][2];
        UNROLL for (int i = 0; i < INPUT_BLOCKS * 2; i++) {
          u32 sum = multiply_half2(window[0][i / 2][i % 2], taps[0]);
          UNROLL for (int tap = 1; tap < SPAN; tap++) sum = fma_half2(window[tap][i / 2][i % 2], taps[tap * UP], sum);
          column[i / 2][i % 2] = sum;
        }
        UNROLL for (int block = 0; block < FINE_BLOCKS; block++)
          mma_float16(fine[block], column[block / UP], column[block / UP + 1], up_fragments[rank][block % UP]);
      }

      if (MODE == BACKWARD && any_clamped) {  // Rare.
        UNROLL for (int i = 0; i < FINE_BLOCKS * 2; i++) {
          const u32 codes = signs[i / 2] >> (sign_shift + i % 2 * 8), mask = (codes >> 1 & 0x00010001u) * 0xFFFFu;
          const u32 clamped_gradient = (fine[i / 2][i % 2] & mask) ^ (codes << 15 & 0x80008000u);
          fine[i / 2][i % 2] &= ~mask;
          const bool owned = row_owned && (i / 2 < OWNED_BLOCKS || last_strip);
          clamped_sum[i % 2] += owned ? get_low(clamped_gradient) + get_high(clamped_gradient) : 0.f;
        }
      }
      u32 maxima[2] = {};
      UNROLL for (int block = 0; block < FINE_BLOCKS; block++) {
        u32(&value)[2] = fine[block];
        if (MODE == BACKWARD) {
          UNROLL for (int half = 0; half < 2; half++) {
            const u32 negative = signs[block] << (15 - sign_shift - half * 8) & 0x80008000u;
            value[half] = fma_half2(value[half], args.abs_weight ^ negative, value[half]);
          }
          continue;
        }
        if (MODE == RECORD) signs[block] |= permute_bytes(value[0], value[1], 0xFBD9) & 0x01010101u << sign_shift;
        UNROLL for (int half = 0; half < 2; half++) {
          value[half] = fma_half2(abs_half2(value[half]), args.abs_weight, value[half]);
          if (MODE == INFER) value[half] = clamp_half2(value[half], args.clamp);
          else maxima[half] = max_half2(maxima[half], abs_half2(value[half]));
        }
      }
      const u32 maximum = max_half2(max_half2(maxima[0], maxima[1]), args.clamp);
      if (MODE == RECORD && any_in_warp(maximum != args.clamp)) {  // Rare.
        UNROLL for (int block = 0; block < FINE_BLOCKS; block++) {
          u32 clamped[2];
          UNROLL for (int half = 0; half < 2; half++) {
            const u32 value = fine[block][half];
            clamped[half] = compare_not_equal_half2(value, fine[block][half] = clamp_half2(value, args.clamp));
          }
          signs[block] |= permute_bytes(clamped[0], clamped[1], 0x7351) & 0x02020202u << sign_shift;
        }
      }
      if (MODE == RECORD && substep == PERIOD - 1) {
        u32* target = get_sign_row(fine_row >> 2);
        UNROLL for (int block = 0; block < FINE_BLOCKS; block++) {
          if (row_owned && (block < OWNED_BLOCKS || last_strip) && has_signs(block)) target[block * 32] = signs[block];
          signs[block] = 0;
        }
      }

      UNROLL for (int block = 0; block < OUTPUT_BLOCKS; block++) {
        if (down_phase == 0) {
          UNROLL for (int tap = SPAN - 1; tap > 0; tap--) accumulators[tap][block] = accumulators[tap - 1][block];
          accumulators[0][block] = {};
        }
        UNROLL for (int rank = 0; rank < DOWN_RANK; rank++) {
          Sums row = {};
          UNROLL for (int i = 0; i < DOWN; i++)
            row.add_product(fine[block * DOWN + 2 * i], fine[block * DOWN + 2 * i + 1], down_fragments[rank][i]);
          UNROLL for (int tap = SPAN - 1; tap >= 0; tap--)
            accumulators[tap][block].add_scaled(row, args.down_taps[rank][tap * DOWN + down_phase]);
        }
      }

      const int output_index = fine_index / DOWN - (SPAN - 1);
      if (down_phase == DOWN - 1 && (u32)output_index < (u32)row_count && output_y + output_index >= 0) {
        const i64 output_row = (i64)sample * args.output_height + output_y + output_index;
        u16* target = args.output + (output_row * args.output_width + output_x) * channels + channel;
        UNROLL for (int i = 0; i < OUTPUT_BLOCKS * 2; i++) {
          const int x = i / 2 * 8 + i % 2;
          const Sums& sums = accumulators[SPAN - 1][i / 2];
          const float first = sums.get_value(i % 2), second = sums.get_value(2 + i % 2);
          const bool valid = channel_valid && (u32)(output_x + x) < (u32)args.output_width;
          store_if(valid, target + x * channels, pack_half2(first * output_scale[0], second * output_scale[1]));
          if (MODE == BACKWARD && valid) output_sum[0] += first, output_sum[1] += second;
        }
      }
    }
  }
  wait_for_copies<0>();

  if (MODE == BACKWARD && channel_valid) {  // write_sums in lane.h derives these expressions.
    const i64 plane = (i64)args.batch * channels, part = (segment * args.strips + strip) * 4 + quad;
    UNROLL for (int half = 0; half < 2; half++) {
      const int index = channel + half;
      const float scale = args.scale[(i64)sample * args.scale_stride + index];
      const float post = args.post[(i64)sample * args.post_stride + index];
      const float d_bias = output_sum[half] * post * args.output_gain;
      const float dy_y = quad == pair / 2 ? product_sum[half] : 0.f;
      float* sums = args.sums + part * 3 * plane + (i64)sample * channels + index;
      sums[0] = (dy_y - clamped_sum[half] * post * args.clamp_gain - args.bias[index] * d_bias) / scale;
      sums[plane] = d_bias;
      sums[2 * plane] = dy_y / post;
    }
  }
}
