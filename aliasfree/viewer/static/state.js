// The state of the controls, which the URL's fragment stores, and the requests that it gives.

const POSE_DEFAULTS = {
  seed: 0, x: 0, y: 0, label: 0, labelVector: "", trunc: 1, mixSeed: 1, mixedStyles: [],
  edits: {}, // By direction: [amount, layers].
  anchor: false, shiftX: 0, shiftY: 0, angle: 0,
};
const DEFAULTS = {
  ...POSE_DEFAULTS,
  source: 0,
  snapshot: "", // Empty while it follows the newest.
  direction: 0, width: 1, height: 1, blendSource: -1, blendWeight: 0.5, blendDepth: 0, layer: "", channel: 0,
  keyframes: [], // Results of getPose.
  seconds: 2,
};
const SAVE_INTERVAL_MS = 350; // Browsers limit the rate of replaceState, Safari to 100 in 30 seconds.
const LAYER_RANGES = { coarse: [0, 1 / 3], middle: [1 / 3, 2 / 3], fine: [2 / 3, 1] };

export const state = structuredClone(DEFAULTS);
let saveTimer;

const getType = (value) => Object.prototype.toString.call(value);
const selectChanged = (defaults) =>
  Object.keys(defaults).filter((key) => JSON.stringify(state[key]) !== JSON.stringify(defaults[key]));

// Ignores an entry that is not valid, such as the last of a truncated address.
export function loadState() {
  Object.assign(state, structuredClone(DEFAULTS));
  for (const [key, text] of new URLSearchParams(location.hash.slice(1))) {
    try {
      const value = JSON.parse(text);
      if (Object.hasOwn(DEFAULTS, key) && getType(value) === getType(DEFAULTS[key])) state[key] = value;
    } catch {
      continue;
    }
  }
}

export function saveState() {
  clearTimeout(saveTimer);
  saveTimer = undefined;
  const fragment = new URLSearchParams(selectChanged(DEFAULTS).map((key) => [key, JSON.stringify(state[key])]));
  history.replaceState(null, "", `${location.search}#${fragment}`);
}

// For a control that is still moving.
export function scheduleSave() {
  saveTimer ??= setTimeout(saveState, SAVE_INTERVAL_MS);
}

export const getPose = () => structuredClone(Object.fromEntries(selectChanged(POSE_DEFAULTS).map((key) => [key, state[key]])));
export const setPose = (pose) => Object.assign(state, structuredClone({ ...POSE_DEFAULTS, ...pose }));

// Keeps the seeds, the label and the keyframes.
export function resetView() {
  const { seed, label, labelVector, mixSeed } = state;
  setPose({ seed, label, labelVector, mixSeed });
  Object.assign(state, { width: 1, height: 1, blendSource: -1 });
}

function listStyles(layers, count) {
  if (!Object.hasOwn(LAYER_RANGES, layers)) return null;
  const [first, last] = LAYER_RANGES[layers].map((fraction) => Math.round(fraction * count));
  return last > first ? Array.from({ length: last - first }, (_, index) => first + index) : null;
}

// Omits what `model` lacks, as the models that are side by side may differ.
export function createPoseRequest(changes, model) {
  const pose = { ...POSE_DEFAULTS, ...changes };
  const latent = {
    seed: pose.seed,
    x: pose.x,
    y: pose.y,
    label: pose.label < model.classes.length ? pose.label : 0,
    label_vector: (model.vector_length && pose.labelVector) || null,
    trunc: pose.trunc,
    mix_seed: pose.mixSeed,
    mixed_styles: pose.mixedStyles.filter((index) => index < model.styles),
    edits: Object.entries(pose.edits)
      .filter(([index, [amount]]) => amount && index < model.directions)
      .map(([index, [amount, layers]]) => [Number(index), amount, listStyles(layers, model.styles)]),
    anchor: pose.anchor && model.has_input_transform,
  };
  return { latent, transform: model.has_input_transform ? { x: pose.shiftX, y: pose.shiftY, angle: pose.angle } : {} };
}
