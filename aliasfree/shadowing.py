"""Detects another project's `dnnlib` or `torch_utils` in the place of ours. This must import neither."""

from importlib.util import find_spec
from pathlib import Path


def check_packages() -> None:
    for name in ("dnnlib", "torch_utils"):
        origin = Path(getattr(find_spec(name), "origin", None) or __file__).resolve()
        if origin.parent.parent != Path(__file__).resolve().parent.parent:
            path = origin.parent if origin.name == "__init__.py" else origin
            raise ImportError(
                f"{path} shadows aliasfree's own {name}. Run the script from another directory, or move dnnlib, "
                f"torch_utils, training, metrics and legacy.py out of {path.parent}: aliasfree provides those names."
            )
