// The jobs of jobs.py. A lane processes `run` pixels of one sample, and writes its own partial sums, since atomic
// additions would round differently from run to run.

enum Kind { ACTIVATE, GATE, GATE_GRADIENT, MEAN_SQUARE };

// Images are [batch, pixels, channels]. Null stands for the identity in the small operands.
struct Args {
  Grid grid;  // Its rows are the parts of a sample.
  const Stored* inputs[3];
  Stored* outputs[2];
  const float *scale, *post;  // [batch, channels], with rows scale_stride and post_stride apart.
  const float* bias;          // [channels]
  const float* noise;         // [batch, pixels], with rows noise_stride apart.
  const float* strength;      // A scalar that multiplies the noise.
  const float* d_sums;        // GATE_GRADIENT: [4, batch, channels]
  float* sums;                // [parts, SUMS, batch, channels]
  int pixels, run, part_stride, pixel_stride, scale_stride, post_stride, noise_stride;
  float gain, slope, clamp;
};

constexpr int INPUTS = KIND == GATE_GRADIENT ? 3 : KIND == GATE ? 2 : 1;
constexpr int OUTPUTS = KIND == GATE_GRADIENT ? 2 : KIND == MEAN_SQUARE ? 0 : 1;
constexpr int UNROLLED = LANES > 1 ? 1 : 4 / INPUTS;  // Pixels whose loads a GPU thread has in flight.

struct Constants {
  float strength;

  INLINE Constants(const Args& args) : strength(args.strength ? *args.strength : 1.0f) {}
};

INLINE Value round_to_stored(Value value) {
  Stored stored[LANES];
  store(stored, value);
  return load(stored);
}

// The small operands of one channel of one sample.
struct Channel {
  Value scale, post, bias, limit, d_sums[4];

  INLINE void read(const Args& args, int sample, int channel) {
    scale = args.scale ? load(args.scale + Index(sample) * args.scale_stride + channel) : ZERO + 1.0f;
    post = args.post ? load(args.post + Index(sample) * args.post_stride + channel) : ZERO + 1.0f;
    bias = args.bias ? load(args.bias + channel) : ZERO;
    limit = round_to_stored(get_magnitude(post * args.clamp));  // The magnitude of a clamped output.
    UNROLL for (int i = 0; KIND == GATE_GRADIENT && i < 4; i++)
      d_sums[i] = load(args.d_sums + (Index(i) * args.grid.batch + sample) * args.grid.channels + channel);
  }
};

// NaN passes through, so that divergence is detected.
INLINE Value apply_leaky_relu(const Args& args, Value value) {
  value = value < 0 ? value * args.slope : value;
  return value > args.clamp ? ZERO + args.clamp : value < -args.clamp ? ZERO - args.clamp : value;
}

// `first`, `y` and `third` are the inputs, and the first two are replaced by the outputs.
INLINE void compute_value(const Args& args, const Channel& channel, float noise, Value& first, Value& y, Value third,
                          Value* sums) {
  if constexpr (KIND == ACTIVATE) {
    first = apply_leaky_relu(args, (first * channel.scale + (channel.bias + noise)) * args.gain) * channel.post;
  } else if constexpr (KIND == MEAN_SQUARE) {
    sums[0] += first * first;
  } else {
    const Value dy = first;
    const auto clamped = get_magnitude(y) >= channel.limit;
    const Value slope = clamped ? Value{} : y * channel.post > 0 ? ZERO + args.gain : ZERO + args.gain * args.slope;
    const Value gated = dy * slope;
    if constexpr (KIND == GATE) {
      const Value terms[4] = {gated, gated * noise, dy * y, clamped ? Value{} : dy * y};
      UNROLL for (int i = 0; i < SUMS; i++) sums[i] += terms[i];
      first = gated * channel.scale;
    } else {
      const Value* d_sums = channel.d_sums;
      const Value d_product = clamped ? d_sums[2] : d_sums[2] + d_sums[3];
      first = slope * (third * channel.scale + d_sums[0] + d_sums[1] * noise) + y * d_product;
      y = dy * d_product;
      sums[0] += gated * third;
    }
  }
}

INLINE void compute_lane(const Args& args, const Constants& constants, int sample, int part, int, int channel) {
  Channel channels[PACK];
  UNROLL for (int k = 0; k < PACK; k++) channels[k].read(args, sample, channel + k);
  Value sums[PACK][4] = {};
  const Index origin = Index(sample) * args.pixels * args.grid.channels + channel;
  for (int step = 0; step < args.run; step += UNROLLED) {
    const int first_pixel = part * args.part_stride + step * args.pixel_stride;
    Value values[UNROLLED][3][PACK] = {};
    UNROLL for (int j = 0; j < UNROLLED; j++) {
      const int pixel = first_pixel + j * args.pixel_stride;
      UNROLL for (int i = 0; i < INPUTS; i++)
        if (pixel < args.pixels) load_pack(args.inputs[i] + origin + Index(pixel) * args.grid.channels, values[j][i]);
    }
    UNROLL for (int j = 0; j < UNROLLED; j++) {
      const int pixel = first_pixel + j * args.pixel_stride;
      if (pixel >= args.pixels) break;
      const Index noise_index = Index(sample) * args.noise_stride + pixel;
      const float noise = args.noise ? args.noise[noise_index] * constants.strength : 0.0f;
      UNROLL for (int k = 0; k < PACK; k++)
        compute_value(args, channels[k], noise, values[j][0][k], values[j][1][k], values[j][2][k], sums[k]);
      UNROLL for (int i = 0; i < OUTPUTS; i++)
        store_pack(args.outputs[i] + origin + Index(pixel) * args.grid.channels, values[j][i]);
    }
  }
  UNROLL for (int i = 0; i < SUMS; i++) {
    float* target = args.sums + ((Index(part) * SUMS + i) * args.grid.batch + sample) * args.grid.channels + channel;
    UNROLL for (int k = 0; k < PACK; k++) {
      const Value post = channels[k].post;
      store(target + k, KIND == MEAN_SQUARE ? sums[k][i] * args.gain / (post * post) : sums[k][i]);
    }
  }
}
