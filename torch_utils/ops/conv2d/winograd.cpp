// The tile transforms of Winograd's F(4x4, 3x3) (Lavin and Gray 2016, Section 4.3).
// A transformed 6x6 tile is called a spectrum. winograd.py multiplies the spectra of layers that are not narrow.

#include "vector.h"

namespace {

using Index = long long;

// An image [batch, height, width, channels], partitioned into rows by columns of tiles with a stride of 4 pixels.
struct Tiling {
  float* image;
  Index height, width, channels, rows, columns, padding;
};

constexpr float BT[6][6] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                            {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
constexpr float AT[4][6] = {{1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};

// put(i, j, (M X M^T)[i][j]), where get gives X.
template <int OUT, int IN, class Matrix, class Get, class Put> INLINE void apply_transform(Matrix m, Get get, Put put) {
  Value partial[OUT][IN];
  const auto dot = [&](int i, const Value* values) __attribute__((always_inline)) {
    Value sum = ZERO;
    UNROLL for (int k = 0; k < IN; k++) if (m(i, k)) sum += values[k] * m(i, k);
    return sum;
  };
  UNROLL for (int j = 0; j < IN; j++) {
    Value column[IN];
    UNROLL for (int k = 0; k < IN; k++) column[k] = get(k, j);
    UNROLL for (int i = 0; i < OUT; i++) partial[i][j] = dot(i, column);
  }
  UNROLL for (int i = 0; i < OUT; i++)
    UNROLL for (int j = 0; j < OUT; j++) put(i, j, dot(j, partial[i]));
}

enum Kind { FROM_INPUT, TO_OUTPUT, FROM_OUTPUT };  // The last is the transpose of TO_OUTPUT.

// Between a tile and its spectrum, whose 36 values lie `plane` floats apart. Pixels outside the image read as zero.
template <Kind KIND> void transform_tile(const Tiling& tiling, Index tile, float* spectrum, Index plane) {
  constexpr int SIDE = KIND == FROM_INPUT ? 6 : 4;
  const auto [image, height, width, channels, rows, columns, padding] = tiling;
  const Index band = tile / columns, sample = band / rows;
  const Index top = band % rows * 4 - padding, left = tile % columns * 4 - padding;
  float* pixels[SIDE][SIDE];
  for (Index y = top; y < top + SIDE; y++)
    for (Index x = left; x < left + SIDE; x++) {
      const bool inside = y >= 0 && y < height && x >= 0 && x < width;
      pixels[y - top][x - left] = inside ? image + ((sample * height + y) * width + x) * channels : nullptr;
    }
  const auto m = [](int i, int k) { return KIND == FROM_INPUT ? BT[i][k] : KIND == TO_OUTPUT ? AT[i][k] : AT[k][i]; };
  for (Index start = 0; start < channels; start += LANES) {
    const Index c = start + LANES > channels ? channels - LANES : start;
    if constexpr (KIND == TO_OUTPUT)
      apply_transform<SIDE, 6>(m, [&](int i, int j) { return load(spectrum + (i * 6 + j) * plane + c); },
                               [&](int i, int j, Value value) { if (pixels[i][j]) store(pixels[i][j] + c, value); });
    else
      apply_transform<6, SIDE>(m, [&](int i, int j) { return pixels[i][j] ? load(pixels[i][j] + c) : Value{}; },
                               [&](int i, int j, Value value) { store(spectrum + (i * 6 + j) * plane + c, value); });
  }
}

// The spectra of tiles first to first + count are [36, count, channels].
template <Kind KIND> void transform_tiles(const void* packed, float* spectra, Index first, Index count, int threads) {
  const Tiling tiling = read<Tiling>(packed);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (Index index = 0; index < count; index++)
    transform_tile<KIND>(tiling, first + index, spectra + index * tiling.channels, count * tiling.channels);
}

// With few channels, moving spectra between cores is slower than multiplying them. So one thread transforms,
// multiplies and stores BLOCK tiles. Channels are then multiples of 16, up to MAX_NARROW.
constexpr int BLOCK = 16, MAX_NARROW = 64, PLANE = BLOCK * MAX_NARROW + 16;

// c[m][n] = sum over k of a[m * a_m + k * a_k] * b[k][n], added to c if ADD. M and N are multiples of 16.
template <bool ADD>
INLINE void multiply_matrices(const float* a, int a_m, int a_k, const float* b, float* c, int M, int N, int K) {
  constexpr int SUM_COLUMNS = 16 / LANES, SUM_ROWS = 8 / SUM_COLUMNS;
  for (int n = 0; n < N; n += 16)
    for (int m = 0; m < M; m += SUM_ROWS) {
      Value sums[SUM_ROWS][SUM_COLUMNS];
      UNROLL for (int i = 0; i < SUM_ROWS; i++)
        UNROLL for (int j = 0; j < SUM_COLUMNS; j++) sums[i][j] = ADD ? load(c + (m + i) * N + n + j * LANES) : Value{};
      for (int k = 0; k < K; k++)
        UNROLL for (int i = 0; i < SUM_ROWS; i++)
          UNROLL for (int j = 0; j < SUM_COLUMNS; j++)
            sums[i][j] += load(b + k * N + n + j * LANES) * a[(m + i) * a_m + k * a_k];
      UNROLL for (int i = 0; i < SUM_ROWS; i++)
        UNROLL for (int j = 0; j < SUM_COLUMNS; j++) store(c + (m + i) * N + n + j * LANES, sums[i][j]);
    }
}

// Computes y from x and `weights` [36, inputs, outputs]. If GRADIENT, adds the weight gradient of x and dy to a zeroed
// [threads, 36, inputs, outputs]. `scratch` is a zeroed [threads, 2, 36, PLANE].
template <bool GRADIENT>
void convolve_blocks(const void* packed_x, const void* packed_y, float* weights, float* scratch, Index tiles,
                     int threads) {
  const Tiling x = read<Tiling>(packed_x), y = read<Tiling>(packed_y);
  const int inputs = x.channels, outputs = y.channels;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int part = 0; part < threads; part++) {
    float *in = scratch + Index(part) * 72 * PLANE, *out = in + 36 * PLANE;
    for (Index first = tiles * part / threads, end = tiles * (part + 1) / threads; first < end; first += BLOCK) {
      const int count = end - first < BLOCK ? end - first : BLOCK;
      for (int t = 0; t < count; t++) transform_tile<FROM_INPUT>(x, first + t, in + t * inputs, PLANE);
      for (int t = 0; GRADIENT && t < count; t++) transform_tile<FROM_OUTPUT>(y, first + t, out + t * outputs, PLANE);
      for (int f = 0; f < 36; f++) {
        float* w = weights + Index(GRADIENT * part * 36 + f) * inputs * outputs;
        if constexpr (GRADIENT)
          multiply_matrices<true>(in + f * PLANE, 1, inputs, out + f * PLANE, w, inputs, outputs, count);
        else
          multiply_matrices<false>(in + f * PLANE, inputs, 1, w, out + f * PLANE, BLOCK, outputs, inputs);
      }
      for (int t = 0; !GRADIENT && t < count; t++) transform_tile<TO_OUTPUT>(y, first + t, out + t * outputs, PLANE);
    }
  }
}

}  // namespace

#define EXPORT_TRANSFORM(name, kind)                                                              \
  extern "C" void name(const void* tiling, float* spectra, Index first, Index count, int threads) { \
    transform_tiles<kind>(tiling, spectra, first, count, threads);                                  \
  }
EXPORT_TRANSFORM(transform_input, FROM_INPUT)
EXPORT_TRANSFORM(inverse_transform_output, TO_OUTPUT)
EXPORT_TRANSFORM(transform_gradient, FROM_OUTPUT)

extern "C" void convolve_narrow(const void* x, const void* y, float* weights, float* scratch, Index tiles,
                                bool gradient, int threads) {
  (gradient ? convolve_blocks<true> : convolve_blocks<false>)(x, y, weights, scratch, tiles, threads);
}
