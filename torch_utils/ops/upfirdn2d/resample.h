// The job of job.py. A lane computes a block of OUTPUTS_Y by OUTPUTS_X pixels.

// Images are [batch, height, width, channels].
struct Args {
  Grid grid;
  const Stored* input;
  Stored* output;
  const float* taps;  // [TAPS_Y, TAPS_X]
  int in_height, in_width, out_height, out_width;
  int top, left;  // The first input that the first output can need.
  int flip;
  float gain;
};

struct Constants {
  float taps[TAPS_Y * TAPS_X];  // In the order of a correlation.

  INLINE Constants(const Args& args) {
    UNROLL for (int k = 0; k < TAPS_Y * TAPS_X; k++)
      taps[k] = args.taps[args.flip ? TAPS_Y * TAPS_X - 1 - k : k] * args.gain;
  }
};

// Along either axis, output o of a block takes its input i with the tap i * UP - PHASE - o * DOWN.
INLINE void compute_lane(const Args& args, const Constants& constants, int sample, int block_y, int block_x,
                         int channel) {
  static_assert(OUTPUTS_Y * DOWN_Y % UP_Y == 0 && OUTPUTS_X * DOWN_X % UP_X == 0, "blocks must share a phase");
  constexpr int ROWS = ((OUTPUTS_Y - 1) * DOWN_Y + TAPS_Y - 1 + PHASE_Y) / UP_Y + 1;
  constexpr int COLUMNS = ((OUTPUTS_X - 1) * DOWN_X + TAPS_X - 1 + PHASE_X) / UP_X + 1;
  const int y = block_y * OUTPUTS_Y, x = block_x * OUTPUTS_X, channels = args.grid.channels;
  const int top = args.top + y * DOWN_Y / UP_Y, left = args.left + x * DOWN_X / UP_X;
  Value sums[OUTPUTS_Y][OUTPUTS_X][PACK] = {};
  UNROLL for (int i = 0; i < ROWS; i++) {
    const unsigned width = unsigned(top + i) < unsigned(args.in_height) ? args.in_width : 0;
    const Index row = ((Index(sample) * args.in_height + top + i) * args.in_width + left) * channels + channel;
    UNROLL for (int j = 0; j < COLUMNS; j++) {
      Value values[PACK] = {};
      if (unsigned(left + j) < width) load_pack(args.input + row + j * channels, values);
      UNROLL for (int oy = 0; oy < OUTPUTS_Y; oy++)
        UNROLL for (int ox = 0; ox < OUTPUTS_X; ox++) {
          const int ty = i * UP_Y - PHASE_Y - oy * DOWN_Y, tx = j * UP_X - PHASE_X - ox * DOWN_X;
          if (ty < 0 || ty >= TAPS_Y || tx < 0 || tx >= TAPS_X) continue;
          UNROLL for (int k = 0; k < PACK; k++) sums[oy][ox][k] += values[k] * constants.taps[ty * TAPS_X + tx];
        }
    }
  }
  UNROLL for (int oy = 0; oy < OUTPUTS_Y; oy++) {
    const Index row = ((Index(sample) * args.out_height + y + oy) * args.out_width + x) * channels + channel;
    UNROLL for (int ox = 0; ox < OUTPUTS_X; ox++)
      if (y + oy < args.out_height && x + ox < args.out_width)
        store_pack(args.output + row + ox * channels, sums[oy][ox]);
  }
}
