"""Options that have no effect on a run, given its other options."""

import logging
from collections.abc import Collection

from dnnlib.errors import UserError
from metrics import METRICS
from training.config.resolved import ResolvedConfig

NVIDIA_OPTIONS = ("p", "target", "nobench")  # NVlabs/stylegan3 ignores these where they do not apply.

log = logging.getLogger(__name__)


def check_applicability(config: ResolvedConfig, keys: Collection[str]) -> None:
    """Only the explicit `keys` are checked: a preset may hold settings that an argument has made irrelevant."""
    for key, reason in (_find_inapplicable_options(config) | config.recipe.find_inapplicable_options()).items():
        if key in keys and key in NVIDIA_OPTIONS:
            log.warning("`%s` has no effect %s.", key, reason)
        elif key in keys:
            raise UserError(f"`{key}` has no effect {reason}. Omit it.")


def _find_inapplicable_options(config: ResolvedConfig) -> dict[str, str]:
    names, hardware = config.logging.metrics, config.hardware
    extractors = {METRICS[name].feature_spec.extractor for name in names}
    with_metrics, with_model = f"with `metrics={','.join(names) or 'none'}`", f"with `model={config.G.model}`"
    reasons = {
        "nobench": hardware.nobench and hardware.device == "cpu" and "on a CPU",
        "metric_samples": not names and with_metrics,
        "inception": "inception" not in extractors and with_metrics,
        "vgg16": not extractors & {"vgg16", "lpips"} and with_metrics,
        "dinov2": "dinov2" not in extractors and with_metrics,
        "map_depth": not hasattr(config.G, "map_depth") and with_model,
        "magnitude_kimg": not hasattr(config.G, "magnitude_ema_beta") and with_model,
        "precision": hardware.precision in ("fp16", "bf16") and not config.has_reduced_layers and "in a float32 model",
    }
    return {key: reason for key, reason in reasons.items() if reason}
