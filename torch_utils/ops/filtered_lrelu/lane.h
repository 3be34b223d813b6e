// The filtered leaky ReLU for one lane: one channel of one tile, STRIP outputs wide.
//
// A lane iterates over the rows of its tile, buffering UP_SPAN input rows and DOWN_SPAN partial output rows. Each
// fine (upsampled) row is computed, activated and added to the partial rows at once, so it is never written to
// memory. Lanes are independent. On a GPU a lane is a thread; on a CPU it is one element of a vector.
//
// The backward pass has the same shape: it upsamples dy with the downsampling filter, multiplies by the
// activation's slope, and downsamples with the upsampling filter.
//
// Along either axis, with t a position on the fine grid:
//
//     fine[t]   = sum over i of input[i] * up_taps[t - i * UP]
//     output[o] = sum over j of activated[origin + o * DOWN + j] * down_taps[j]
//
// The platform header supplies Value, Bits, Stored, RingBuffer and their helper functions. variant.py defines the
// upper-case constants; PHASE_X and PHASE_Y are the origin modulo UP, and PAIRS_ROWS selects downsample_pair.

enum Mode { INFER, RECORD, BACKWARD };
enum Form { SEPARABLE, FULL, MIRRORED };  // MIRRORED is a FULL filter that is symmetric along both axes.

// Images are [batch, height, width, channels]. lane.py packs this struct field by field.
struct Args {
  const Stored* input;
  Stored* output;
  unsigned* signs;       // [batch, sign_rows, sign_words, channels]; RECORD writes it and BACKWARD reads it.
  const float* scale;    // [batch, channels]: multiplies x, before the bias.
  const float* bias;     // [channels]
  const float* post;     // [batch, channels]: multiplies y.
  const Stored* result;  // BACKWARD: y, or null where scale and post need no gradient.
  float* sums;           // BACKWARD: [tiles * strips, 3, batch, channels], partial sums of d(scale, bias, post).
  int batch, channels, in_height, in_width, out_height, out_width, scale_stride, post_stride;
  int origin_y, origin_x, sign_rows, sign_words, tile_rows, tiles, strips;
  float gain, slope, clamp;
  float up_taps[UP_FORM == SEPARABLE ? UP_TAPS : UP_TAPS * UP_TAPS];
  float down_taps[DOWN_FORM == SEPARABLE ? DOWN_TAPS : DOWN_TAPS * DOWN_TAPS];
};

constexpr int UP_SPAN = UP_TAPS / UP;                   // Input rows that one fine row needs.
constexpr int DOWN_SPAN = DOWN_TAPS / DOWN;             // Output rows that one fine row reaches.
constexpr int PERIOD = UP > DOWN ? UP : DOWN;           // Fine rows after which the pattern of taps repeats.
constexpr int FINE = (STRIP - 1) * DOWN + DOWN_TAPS;    // Fine columns that the strip needs.
constexpr int OWNED = STRIP * DOWN;                     // Those of them that the next strip does not compute too.
constexpr int GROUPS = (PHASE_X + FINE + UP - 1) / UP;  // Runs of UP fine columns that share their inputs.
constexpr int INPUTS = GROUPS + UP_SPAN - 1;            // Input columns that the strip needs.

// A word of `signs` describes 16 fine columns, from the top bits down: 2 if negative, plus 1 if clamped.
constexpr int PER_WORD = 16;
constexpr int WORDS = (FINE + PER_WORD - 1) / PER_WORD;
constexpr unsigned ALL_CLAMPED = 0x55555555u;
INLINE constexpr unsigned get_negative_bit(int column) { return 0x80000000u >> 2 * (column % PER_WORD); }
INLINE constexpr unsigned get_clamped_bit(int column) { return get_negative_bit(column) >> 1; }

static_assert(OWNED % UP == 0, "every strip must start on the same phase");
static_assert(MODE != RECORD || OWNED % PER_WORD == 0, "two strips must not write the same word");

using Index = long long;  // Tensors may hold more than 2^31 elements.
using InputRows = RingBuffer<UP_SPAN, INPUTS>;
using OutputRows = RingBuffer<DOWN_SPAN, STRIP>;

INLINE int get_min(int a, int b) { return a < b ? a : b; }
INLINE int clamp_index(int index, int size) { return index < 0 ? 0 : get_min(index, size - 1); }

// Call body(start, j) for the columns start + j below COUNT - trimmed, in runs of RUN, so that j is a constant.
// A GPU unrolls the runs as well, to keep rows in registers. A CPU loops, to keep its taps there and its code small.
template <int COUNT, int RUN, class Body> INLINE void for_columns(int trimmed, Body body) {
  const int run_end = COUNT / RUN * RUN - trimmed;
  UNROLL_COLUMNS for (int start = 0; start < run_end; start += RUN)
    UNROLL for (int j = 0; j < RUN; j++) body(start, j);
  UNROLL for (int j = 0; j < COUNT % RUN; j++) body(run_end, j);
}

// The output region and the channel of one lane.
struct Tile {
  int sample, channel, tile, strip;
  int top, left, rows;      // In output pixels.
  int fine_top, fine_left;  // The first fine sample that the tile needs.
  int trimmed;              // Fine columns, in whole words, that a CPU skips as they lie past the image's edge.
  bool last_tile, last_strip;

  INLINE Tile(const Args& args, int sample, int tile, int strip, int channel)
      : sample(sample), channel(channel), tile(tile), strip(strip),
        top(tile * args.tile_rows), left(strip * STRIP), rows(get_min(args.tile_rows, args.out_height - top)),
        fine_top(args.origin_y + top * DOWN), fine_left(args.origin_x + left * DOWN),
        trimmed(TRIMS_COLUMNS ? -get_min(args.out_width - left - STRIP, 0) * DOWN / PER_WORD * PER_WORD : 0),
        last_tile(tile == args.tiles - 1), last_strip(strip == args.strips - 1) {}

  INLINE Index get_offset(const Args& args, int height, int width, int y, int x) const {
    return ((Index(sample) * height + y) * width + x) * args.channels + channel;
  }

  // Adjacent tiles overlap on the fine grid; exactly one owns each sample.
  INLINE bool owns_row(int row) const { return row >= 0 && (row < rows * DOWN || last_tile); }
  INLINE bool owns_column(int column) const { return column < OWNED || last_strip; }
};

INLINE void read_row(const Args& args, const Tile& tile, int y, Value scale, Value bias, InputRows& rows) {
  rows.advance();
  const int left = (tile.fine_left - PHASE_X) / UP - (UP_SPAN - 1);
  const unsigned width = unsigned(y) < unsigned(args.in_height) ? args.in_width : 0;
  const Index start = tile.get_offset(args, args.in_height, args.in_width, y, left);
  Value* row = rows[0];
  for_columns<INPUTS, 1>(tile.trimmed / UP, LAMBDA(int i, int) {
    Value value = {};
    if (unsigned(left + i) < width) {
      const Stored* pixel = args.input + start + i * args.channels;
      prefetch_below(pixel, args.in_width * args.channels);
      value = MODE == BACKWARD ? load(pixel) : load(pixel) * scale + bias;
    }
    row[i] = value;
  });
}

// The horizontal half of upsampling: add fine column `start + j`, where UP divides `start`, to `sum`.
INLINE Value interpolate(const Value* inputs, const float* taps, int start, int j, Value sum) {
  const Value* newest = inputs + unsigned(start) / UP + (j + PHASE_X) / UP + UP_SPAN - 1;
  UNROLL for (int k = 0; k < UP_SPAN; k++) sum += newest[-k] * taps[(j + PHASE_X) % UP + k * UP];
  return sum;
}

// Add one row of a two-dimensional filter, applied to one row of inputs, to `fine`.
INLINE void accumulate(const Tile& tile, const Value* inputs, const float* taps, bool first, Value* fine) {
  for_columns<FINE, (UP > 4 ? UP : 4)>(tile.trimmed, LAMBDA(int start, int j) {
    fine[start + j] = interpolate(inputs, taps, start, j, first ? ZERO : fine[start + j]);
  });
}

// Compute fine row `phase` of the newest input row, and return it. `next` carries a row from phase 0 to phase 1.
INLINE Value* upsample(const Args& args, const Tile& tile, InputRows& rows, int phase, Value* fine, Value* next) {
  if constexpr (UP_FORM == SEPARABLE) {
    Value column[INPUTS];
    for_columns<INPUTS, 2>(tile.trimmed / UP, LAMBDA(int start, int j) {
      Value sum = ZERO;
      UNROLL for (int k = 0; k < UP_SPAN; k++) sum += rows[k][start + j] * args.up_taps[phase + k * UP];
      column[start + j] = sum;
    });
    accumulate(tile, column, args.up_taps, true, fine);
  } else if constexpr (UP_FORM == MIRRORED) {
    // The two phases use the same taps in reverse order, so they are the sum and difference of an even and an odd
    // part, each of half the height. lane.py has folded the taps into those parts.
    if (phase == 1) return next;
    UNROLL for (int k = 0; k < UP_SPAN / 2; k++) {
      Value even[INPUTS], odd[INPUTS];
      for_columns<INPUTS, 2>(tile.trimmed / UP, LAMBDA(int start, int j) {
        const Value a = rows[k][start + j], b = rows[UP_SPAN - 1 - k][start + j];
        even[start + j] = a + b, odd[start + j] = a - b;
      });
      accumulate(tile, even, args.up_taps + 2 * k * UP_TAPS, k == 0, fine);
      accumulate(tile, odd, args.up_taps + (2 * k + 1) * UP_TAPS, k == 0, next);
    }
    for_columns<FINE, 4>(tile.trimmed, LAMBDA(int start, int j) {
      const Value even = fine[start + j], odd = next[start + j];
      fine[start + j] = even + odd, next[start + j] = even - odd;
    });
  } else {
    UNROLL for (int k = 0; k < UP_SPAN; k++)
      accumulate(tile, rows[k], args.up_taps + (phase + k * UP) * UP_TAPS, k == 0, fine);
  }
  return fine;
}

// The leaky ReLU is (u + abs_weight * |u|) * get_forward_gain(): one multiply-add here, and a factor on the output.
INLINE float get_forward_gain(const Args& args) { return args.gain * (1 + args.slope) / 2; }

INLINE void activate(const Args& args, const Tile& tile, int row, float abs_weight, float limit, Value* fine) {
  Value maxima[2] = {};  // Two independent dependency chains.
  Bits words[WORDS], bits = {};
  for_columns<FINE, PER_WORD>(tile.trimmed, LAMBDA(int start, int j) {
    Value& value = fine[start + j];
    const Bits sign = as_bits(value) & get_negative_bit(0);
    value += abs_weight * clear_sign(value);
    maxima[j % 2] = get_max(maxima[j % 2], clear_sign(value));
    if (MODE != RECORD) return;
    bits = j ? bits | sign >> 2 * j : sign;
    if (j == PER_WORD - 1 || j == (FINE - 1) % PER_WORD) words[start / PER_WORD] = bits;
  });
  if (UNLIKELY(is_any_set(get_max(maxima[0], maxima[1]) > limit))) {
    for_columns<FINE, 1>(tile.trimmed, LAMBDA(int x, int) {
      const auto clamped = clear_sign(fine[x]) > limit;
      if (MODE == RECORD)
        words[x / PER_WORD] = clamped ? words[x / PER_WORD] | get_clamped_bit(x) : words[x / PER_WORD];
      fine[x] = clamped ? (fine[x] < 0 ? ZERO - limit : ZERO + limit) : fine[x];
    });
  }
  const int y = tile.top * DOWN + row, first = tile.left * DOWN / PER_WORD;
  if (MODE != RECORD || !tile.owns_row(row) || y >= args.sign_rows) return;
  unsigned* signs = args.signs + tile.get_offset(args, args.sign_rows, args.sign_words, y, first);
  for_columns<WORDS, 1>(tile.trimmed / PER_WORD, LAMBDA(int word, int) {
    if (tile.owns_column(word * PER_WORD) && first + word < args.sign_words) {
      prefetch_below(signs + word * args.channels, PERIOD * args.sign_words * args.channels);
      store(signs + word * args.channels, words[word]);
    }
  });
}

// Multiply by the recorded slope, and add the gradient of clamped values, with their sign, to `clamped_sum`.
INLINE void apply_slopes(const Args& args, const Tile& tile, int row, Value* fine, Value& clamped_sum) {
  // Outside the recorded grid the gradient is zero, so any sign word is valid there.
  const int y = clamp_index(tile.fine_top + row, args.sign_rows);
  const unsigned* signs = args.signs + tile.get_offset(args, args.sign_rows, args.sign_words, y, 0);
  const int skipped = tile.fine_left & (PER_WORD - 1), first = (tile.fine_left - skipped) / PER_WORD;
  const auto read_word = LAMBDA(int word) {
    const unsigned* address = signs + clamp_index(first + word, args.sign_words) * args.channels;
    prefetch_below(address, PERIOD * args.sign_words * args.channels);
    return load(address);
  };
  Bits words[WORDS], clamps = {}, left = read_word(0);
  for_columns<WORDS, 1>(tile.trimmed / PER_WORD, LAMBDA(int word, int) {
    const Bits right = read_word(word + 1);
    clamps |= words[word] = left << 2 * skipped | right >> 1 >> (31 - 2 * skipped);
    left = right;
  });
  if (UNLIKELY(is_any_set((clamps & ALL_CLAMPED) != 0))) {
    for_columns<FINE, 1>(tile.trimmed, LAMBDA(int x, int) {
      const auto clamped = (words[x / PER_WORD] & get_clamped_bit(x)) != 0;
      const Value signed_gradient = (words[x / PER_WORD] & get_negative_bit(x)) != 0 ? -fine[x] : fine[x];
      if (tile.owns_row(row) && tile.owns_column(x))
        clamped_sum = clamped ? clamped_sum + signed_gradient : clamped_sum;
      fine[x] = clamped ? ZERO : fine[x];
    });
  }
  for_columns<FINE, PER_WORD>(tile.trimmed, LAMBDA(int start, int j) {
    Value& value = fine[start + j];
    value = is_negative(words[start / PER_WORD], j) ? value * args.slope : value;
  });
}

// Add a fine row to the output rows that it reaches. rows[k] takes vertical tap `phase + k * DOWN`.
INLINE void downsample(const Args& args, const Tile& tile, const Value* fine, int phase, OutputRows& rows) {
  if (phase == 0) rows.advance();
  for_columns<STRIP, 1>(tile.trimmed / DOWN, LAMBDA(int x, int) {
    const Value* window = fine + x * DOWN;
    constexpr int TERMS = DOWN_FORM == SEPARABLE ? 1 : DOWN_FORM == MIRRORED ? DOWN_TAPS / 2 : DOWN_TAPS;
    Value terms[TERMS];
    if constexpr (DOWN_FORM == SEPARABLE) {
      terms[0] = ZERO;
      UNROLL for (int j = 0; j < DOWN_TAPS; j++) terms[0] += window[j] * args.down_taps[j];
    } else {
      UNROLL for (int j = 0; j < TERMS; j++)
        terms[j] = DOWN_FORM == MIRRORED ? window[j] + window[DOWN_TAPS - 1 - j] : window[j];
    }
    UNROLL for (int k = 0; k < DOWN_SPAN; k++) {
      const float* taps = args.down_taps + (phase + k * DOWN) * (DOWN_FORM == SEPARABLE ? 1 : DOWN_TAPS);
      Value sum = phase == 0 && k == 0 ? ZERO : rows[k][x];
      UNROLL for (int j = 0; j < TERMS; j++) sum += terms[j] * taps[j];
      rows[k][x] = sum;
    }
  });
}

// The same for both fine rows of an output row. rows[k] and rows[DOWN_SPAN - 1 - k] take the same taps reversed, so
// they get the sum and the difference of an even and an odd part: half the multiplications. lane.py folds the taps.
INLINE void downsample_pair(const Args& args, const Tile& tile, Value* upper, Value* lower, OutputRows& rows) {
  constexpr int HALF_SPAN = DOWN_SPAN / 2, COLUMNS = 2;  // Adjacent outputs share the loads of the taps.
  rows.advance();
  for_columns<FINE, 4>(tile.trimmed, LAMBDA(int start, int j) {
    const Value a = upper[start + j], b = lower[start + j];
    upper[start + j] = a + b, lower[start + j] = a - b;
  });
  for_columns<STRIP / COLUMNS, 1>(tile.trimmed / DOWN / COLUMNS, LAMBDA(int pair, int) {
    Value sums[2][HALF_SPAN][COLUMNS];
    UNROLL for (int part = 0; part < 2; part++)
      UNROLL for (int j = 0; j < DOWN_TAPS / 2; j++)
        UNROLL for (int i = 0; i < COLUMNS; i++) {
          const Value* window = (part ? lower : upper) + (pair * COLUMNS + i) * DOWN;
          const Value term = window[j] + window[DOWN_TAPS - 1 - j];
          UNROLL for (int k = 0; k < HALF_SPAN; k++)
            sums[part][k][i] = (j ? sums[part][k][i] : ZERO) + term * args.down_taps[(2 * k + part) * DOWN_TAPS + j];
        }
    UNROLL for (int k = 0; k < HALF_SPAN; k++)
      UNROLL for (int i = 0, x = pair * COLUMNS; i < COLUMNS; i++, x++) {
        rows[k][x] = (k ? rows[k][x] : ZERO) + (sums[0][k][i] + sums[1][k][i]);
        rows[DOWN_SPAN - 1 - k][x] += sums[0][k][i] - sums[1][k][i];
      }
  });
}

INLINE void write_row(const Args& args, const Tile& tile, int row, const Value* values, Value factor, Value& total) {
  if (unsigned(row) >= unsigned(tile.rows)) return;
  Stored* pixels = args.output + tile.get_offset(args, args.out_height, args.out_width, tile.top + row, tile.left);
  for_columns<STRIP, 1>(tile.trimmed / DOWN, LAMBDA(int x, int) {
    if (tile.left + x < args.out_width) {
      prefetch_below(pixels + x * args.channels, args.out_width * args.channels);
      store(pixels + x * args.channels, values[x] * factor);
      if (MODE == BACKWARD) total += values[x];
    }
  });
}

// The sum of dy * y over this lane's partition of the pixels.
INLINE Value sum_output_products(const Args& args, const Tile& tile) {
  const int top = tile.tile * args.in_height / args.tiles, bottom = (tile.tile + 1) * args.in_height / args.tiles;
  const int left = tile.strip * args.in_width / args.strips, right = (tile.strip + 1) * args.in_width / args.strips;
  Value total = {};
  for (int y = top; y < bottom; y++) {
    Value sum = {};
    Index index = tile.get_offset(args, args.in_height, args.in_width, y, left);
    for (int x = left; x < right; x++, index += args.channels) {
      prefetch_below(args.result + index, args.in_width * args.channels);
      sum += load(args.input + index) * load(args.result + index);
    }
    total += sum;
  }
  return total;
}

// Except where it is clamped, y is homogeneous in v = x * scale + bias, so sum(dv * v) = sum(dy * y) less the
// clamped part. That gives the gradient of `scale` from y, which the next convolution keeps anyway, and not from x.
INLINE void write_sums(const Args& args, const Tile& tile, Value scale, Value bias, Value post, Value total,
                       Value clamped_sum) {
  const Value d_bias = total * post * args.gain, dy_y = args.result ? sum_output_products(args, tile) : ZERO;
  const Index plane = Index(args.batch) * args.channels;
  float* sums = args.sums + (tile.tile * args.strips + tile.strip) * 3 * plane + tile.get_offset(args, 1, 1, 0, 0);
  store(sums, (dy_y - clamped_sum * post * args.clamp - bias * d_bias) / scale);
  store(sums + plane, d_bias);
  store(sums + 2 * plane, dy_y / post);
}

INLINE void compute_tile(const Args& args, const Tile& tile) {
  const Value scale = load(args.scale + Index(tile.sample) * args.scale_stride + tile.channel);
  const Value post = load(args.post + Index(tile.sample) * args.post_stride + tile.channel);
  const Value bias = load(args.bias + tile.channel);
  const Value factor = MODE == BACKWARD ? scale * post * args.gain : post * get_forward_gain(args);
  const float abs_weight = (1 - args.slope) / (1 + args.slope), limit = args.clamp / get_forward_gain(args);

  InputRows inputs;
  OutputRows outputs;
  Value total = {}, clamped_sum = {};
  int y = (tile.fine_top - PHASE_Y) / UP - (UP_SPAN - 1);
  NO_UNROLL for (int k = 1; k < UP_SPAN; k++) read_row(args, tile, y++, scale, bias, inputs);

  const int fine_rows = (tile.rows - 1) * DOWN + DOWN_TAPS;
  Value upper[PAIRS_ROWS ? FINE : 1] = {};
  NO_UNROLL for (int first = -PHASE_Y; first < fine_rows; first += PERIOD) {
    Value buffer[FINE], next[FINE];
    UNROLL for (int step = 0; step < PERIOD; step++) {
      const int row = first + step, down_phase = (step - PHASE_Y + PERIOD) % DOWN;
      if (step % UP == 0) read_row(args, tile, y++, scale, bias, inputs);
      Value* fine = upsample(args, tile, inputs, step % UP, PAIRS_ROWS && down_phase == 0 ? upper : buffer, next);
      if constexpr (MODE == BACKWARD) apply_slopes(args, tile, row, fine, clamped_sum);
      else activate(args, tile, row, abs_weight, limit, fine);
      if constexpr (!PAIRS_ROWS) downsample(args, tile, fine, down_phase, outputs);
      else if (down_phase == 1) downsample_pair(args, tile, upper, fine, outputs);
      if (down_phase == DOWN - 1)
        write_row(args, tile, (row + 1) / DOWN - DOWN_SPAN, outputs[DOWN_SPAN - 1], factor, total);
    }
  }
  if constexpr (MODE == BACKWARD) write_sums(args, tile, scale, bias, post, total, clamped_sum);
}
