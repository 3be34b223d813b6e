// The job of job.py. Reflecting, upsampling and bilinear sampling together weight at most 7x7 pixels of the
// image, so neither the padded nor the upsampled image is stored. The transpose gathers too, so it is
// deterministic. A lane is one pixel of the result, with all PLANES channels; 32 lanes form a tile of 4 rows.

constexpr int TAPS = 12, SPAN = TAPS / 2 + 1, MARGIN = TAPS / 2;

struct Args {
  Grid grid;
  const float* input;  // [batch, PLANES, rows, columns]
  float* output;
  const float* matrices;  // [batch, 2, 3]
  const float* taps;      // [TAPS]
  int height, width;      // Of the image.
};

struct Constants {
  INLINE Constants(const Args&) {}
};

// One axis of the map from a sample's column and row to its position in the upsampled image.
struct Axis {
  float per_column, per_row, offset;
  int side;

  INLINE Axis(const Args& args, const float* row, int side) : per_column(row[0]), per_row(row[1]), side(side) {
    offset = 2 * row[2] + side - 1 - per_column * (args.width + MARGIN - 1) - per_row * (args.height + MARGIN - 1);
  }
  INLINE float get_position(int row, int column) const { return per_column * column + (per_row * row + offset); }
  // One reflection to either side is part of the image, and beyond that it is zero.
  INLINE bool contains(int index, int rate) const {
    return unsigned(index + rate * (side - 1)) < unsigned(rate * (3 * side - 2));
  }
};

INLINE int round_down(float value) {
  const float bounded = value < -1e6f ? -1e6f : value < 1e6f ? value : 1e6f;
  return int(bounded) - (bounded < int(bounded));
}

// The two upsampled pixels around a position, with their bilinear weights times the upsampling gain.
struct Neighbors {
  int first;
  float weights[2];

  INLINE Neighbors(const Axis& axis, float position) : first(round_down(position)) {
    weights[0] = axis.contains(first, 2) ? 2 * (first + 1 - position) : 0.0f;
    weights[1] = axis.contains(first + 1, 2) ? 2 * (position - first) : 0.0f;
  }
};

INLINE float get_tap(const Args& args, int index) { return unsigned(index) < TAPS ? args.taps[index] : 0.0f; }

INLINE float get_weight(const Args& args, const Neighbors& neighbors, int pixel) {
  const int tap = neighbors.first - 2 * pixel + TAPS / 2 - 1;
  return neighbors.weights[0] * get_tap(args, tap) + neighbors.weights[1] * get_tap(args, tap + 1);
}

INLINE void list_pixels(const Args& args, const Axis& axis, float position, int* indices, float* weights) {
  const Neighbors neighbors(axis, position);
  UNROLL for (int k = 0; k < SPAN; k++) {
    const int pixel = ((neighbors.first - TAPS / 2 + 1) >> 1) + k, mirrored = pixel < 0 ? -pixel : pixel;
    const bool inside = axis.contains(pixel, 1);
    indices[k] = !inside ? 0 : mirrored < axis.side ? mirrored : 2 * (axis.side - 1) - mirrored;
    weights[k] = inside ? get_weight(args, neighbors, pixel) : 0.0f;
  }
}

INLINE void gather_pixels(const Args& args, const Axis& x_axis, const Axis& y_axis, const float* image, int row,
                          int column, float* sums) {
  int columns[SPAN], rows[SPAN];
  float x_weights[SPAN], y_weights[SPAN];
  list_pixels(args, x_axis, x_axis.get_position(row, column), columns, x_weights);
  list_pixels(args, y_axis, y_axis.get_position(row, column), rows, y_weights);
  UNROLL for (int plane = 0; plane < PLANES; plane++)
    UNROLL for (int i = 0; i < SPAN; i++) {
      const float* line = image + (plane * args.height + rows[i]) * args.width;
      float sum = 0;
      UNROLL for (int j = 0; j < SPAN; j++) sum += line[columns[j]] * x_weights[j];
      sums[plane] += sum * y_weights[i];
    }
}

// The indices within `radius` of `center`, limited to [0, count).
struct Range {
  int start, stop;

  INLINE Range(float center, float radius, int count)
      : start(round_down(center - radius) + 1), stop(round_down(center + radius) + 1) {
    start = start < 0 ? 0 : start, stop = stop > count ? count : stop;
  }
};

// Adds the samples that read pixel (y, x) of the padded image. They lie in a parallelogram, whose bounding box is read.
INLINE void gather_samples(const Args& args, const Axis& x_axis, const Axis& y_axis, const float* samples, int y, int x,
                           float* sums) {
  const int rows = 2 * (args.height + MARGIN), columns = 2 * (args.width + MARGIN);
  const float inverse = 1 / (x_axis.per_column * y_axis.per_row - x_axis.per_row * y_axis.per_column);
  const float u = 2 * x + 0.5f - x_axis.offset, v = 2 * y + 0.5f - y_axis.offset;
  const float radius = (TAPS + 1) / 2.0f * get_magnitude(inverse);
  const Range row_range((v * x_axis.per_column - u * y_axis.per_column) * inverse,
                        radius * (get_magnitude(x_axis.per_column) + get_magnitude(y_axis.per_column)), rows);
  const Range column_range((u * y_axis.per_row - v * x_axis.per_row) * inverse,
                           radius * (get_magnitude(x_axis.per_row) + get_magnitude(y_axis.per_row)), columns);
  if (column_range.start >= column_range.stop) return;
  for (int row = row_range.start; row < row_range.stop; row++)
    for (int column = column_range.start; column < column_range.stop; column++) {
      const float weight = get_weight(args, Neighbors(x_axis, x_axis.get_position(row, column)), x) *
                           get_weight(args, Neighbors(y_axis, y_axis.get_position(row, column)), y);
      if (weight == 0) continue;
      UNROLL for (int plane = 0; plane < PLANES; plane++)
        sums[plane] += weight * samples[(plane * rows + row) * columns + column];
    }
}

// Copy 0 is the pixel itself. Returns false if a reflection would repeat the edge pixel.
INLINE bool find_copy(const Axis& axis, int pixel, int copy, int& index) {
  index = copy == 0 ? pixel : copy == 1 ? -pixel : 2 * (axis.side - 1) - pixel;
  return copy == 0 || index != pixel;
}

INLINE void compute_lane(const Args& args, const Constants&, int sample, int tile_row, int tile_column, int lane) {
  const int sample_rows = 2 * (args.height + MARGIN), sample_columns = 2 * (args.width + MARGIN);
  const int rows = TRANSPOSED ? args.height : sample_rows, columns = TRANSPOSED ? args.width : sample_columns;
  const int row = tile_row * 4 + lane / 8, column = tile_column * 8 + lane % 8;
  if (row >= rows || column >= columns) return;
  const Axis x_axis(args, args.matrices + sample * 6, args.width);
  const Axis y_axis(args, args.matrices + sample * 6 + 3, args.height);
  const Index planes = Index(sample) * PLANES;
  float sums[PLANES] = {};
  if (TRANSPOSED) {
    for (int copy = 0, y, x; copy < 9; copy++)
      if (find_copy(y_axis, row, copy / 3, y) && find_copy(x_axis, column, copy % 3, x))
        gather_samples(args, x_axis, y_axis, args.input + planes * sample_rows * sample_columns, y, x, sums);
  } else {
    gather_pixels(args, x_axis, y_axis, args.input + planes * args.height * args.width, row, column, sums);
  }
  UNROLL for (int plane = 0; plane < PLANES; plane++)
    args.output[((planes + plane) * rows + row) * columns + column] = sums[plane];
}
