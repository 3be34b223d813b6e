// The jobs of jobs.py. A lane is one pair of an output and an input channel of one layer, with all of its taps.

struct Layer {
  const float* weight;  // [outputs, inputs, taps]
  void* packed;         // [padded_outputs, padded_inputs, taps] with the strides below, or null. BACKWARD: gradient.
  float* d_weight;      // BACKWARD: laid out as `weight`, or null.
  int output_stride, input_stride, tap_stride;
  float gain;  // Zero stands for row_gains.
  unsigned short outputs, inputs, padded_outputs, padded_inputs, taps, reduced;  // If `reduced`, `packed` is Stored.
  int unused;
};

struct Args {
  Grid grid;               // Layers, outputs, 1, inputs.
  const float* row_gains;  // [layers, outputs], or null for 1.
  float* energy;           // [layers, outputs, inputs], or null. BACKWARD: its gradient.
  Layer layers[MAX_LAYERS];
};

struct Constants {
  INLINE Constants(const Args&) {}
};

INLINE void compute_lane(const Args& args, const Constants&, int index, int output, int, int input) {
  const Layer& layer = args.layers[index];
  const int row = index * args.grid.rows + output;
  const bool present = output < layer.outputs && input < layer.inputs;
  const bool stored = layer.packed && output < layer.padded_outputs && input < layer.padded_inputs;
  const float gain = layer.gain ? layer.gain : args.row_gains ? args.row_gains[row] : 1.0f;
  const int first = (output * layer.inputs + input) * layer.taps;
  const int first_packed = output * layer.output_stride + input * layer.input_stride;
  const Index cell = Index(row) * args.grid.channels + input;

  if (BACKWARD) {
    if (!present || !layer.d_weight) return;
    const float d_energy = args.energy ? 2 * gain * args.energy[cell] : 0.0f;
    for (int tap = 0; tap < layer.taps; tap++) {
      const int offset = first_packed + tap * layer.tap_stride;
      Value sum = args.energy ? load(layer.weight + first + tap) * d_energy : ZERO;
      if (stored) sum += layer.reduced ? load((Stored*)layer.packed + offset) : load((float*)layer.packed + offset);
      store(layer.d_weight + first + tap, sum * gain);
    }
    return;
  }
  Value energy = {};
  for (int tap = 0; tap < layer.taps && (present || stored); tap++) {
    const int offset = first_packed + tap * layer.tap_stride;
    const Value value = present ? load(layer.weight + first + tap) * gain : Value{};
    energy += value * value;
    if (stored && layer.reduced) store((Stored*)layer.packed + offset, value);
    if (stored && !layer.reduced) store((float*)layer.packed + offset, value);
  }
  if (args.energy) store(args.energy + cell, energy);
}
