"""Defaults of the library's functions. The commands build their flags and help from them."""

from typing import Final, Literal

SEED: Final = 0
TRUNC: Final = 1.0
TRANSLATE: Final = (0.0, 0.0)
ROTATE: Final = 0.0
NOISE_MODE: Final = "const"
OUTDIR: Final = "out"

SAMPLER: Final = "ddim"
SPACING: Final = "even"
DDIM_STEPS: Final = 50
ETA: Final = 0.0

VIDEO_GRID: Final = (1, 1)
W_FRAMES: Final = 120
VIDEO_FPS: Final = 60
GIF_FPS: Final = 50  # Also the maximum: delays are in centiseconds, and browsers stretch those below two.
VIDEO_QUALITY: Final = 80
KEYFRAME_SECONDS: Final = 2.0
AUDIO_STRENGTH: Final = 1.0

DIRECTION_METHOD: Final = "pca"
DIRECTION_COUNT: Final = 10
DIRECTION_AMOUNT: Final = 3.0

BLEND_WEIGHT: Final = 0.5
BLEND_SOFTNESS: Final = 2.0

MIX_ROWS: Final = range(4)
MIX_COLS: Final = range(4, 8)

PROJECTION_SPACE: Final = "w+"
PROJECTION_STEPS: Final = 1000
TUNING_STEPS: Final = 350

GPUS: Final = 1
METRIC: Final = "fid50k_full"
METRIC_SAMPLES: Final = 50_000
STATISTICS_FEATURES: Final = "inception"

NEAREST_SEEDS: Final = range(8)
NEAREST_NEIGHBORS: Final = 5
NEAREST_FEATURES: Final = "vgg16"

STICKING_NUM: Final = 128
STICKING_COLUMN: Final = 0.5

SPECTRUM_SAMPLES: Final = 10_000
SPECTRUM_BETA: Final = 8.0
SPECTRUM_INTERP: Final = 4
PLOT_DPI: Final = 100.0
HEATMAP_SMOOTH: Final = 1.25
SLICES_SMOOTH: Final = 0.0

Transform = Literal["center-crop", "center-crop-wide"]
AlphaMode = Literal["flatten", "keep"]
DEFAULT_ALPHA: AlphaMode = "flatten"

EXPORT_SUFFIXES = (".safetensors", ".pkl", ".onnx")
OnnxInput = Literal["z", "ws"]
DEFAULT_ONNX_INPUT: OnnxInput = "z"
DEFAULT_ONNX_TRUNCATION = 1

DEFAULT_VIEWER_PORT, MAX_PORT = 8300, 65535
