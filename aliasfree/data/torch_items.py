"""Reads the items of a `torch.utils.data.Dataset`: images as PIL images, tensors or arrays, and their labels."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image
from torch import Tensor

from aliasfree.data import decoding
from aliasfree.data.labels import Labels, index_class_names
from aliasfree.networks.config import MAX_LABEL_WIDTH
from dnnlib.errors import UserError
from torch_utils.random_state import seed_host_generators

Range = tuple[float, float]
FLOAT_RANGES: tuple[Range, ...] = ((0, 1), (-1, 1), (0, 255))
OVERSHOOT = 0.2  # Of a range, as bicubic resampling leaves it.


class TorchDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def read_item(items: TorchDataset, index: int, seed: int) -> tuple[np.ndarray, Any]:
    """The `[height, width, channels]` values and the label, or None. `seed` determines random transforms."""
    with seed_host_generators(seed):
        item = items[index]
    if isinstance(item, Mapping) and "image" in item:
        item = item["image"], item.get("label")
    image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
    return _to_array(image, index), label.tolist() if isinstance(label, Tensor | np.ndarray | np.generic) else label


def _to_array(image: Any, index: int) -> np.ndarray:
    if isinstance(image, Image.Image):
        header = decoding.read_header(image)
        return decoding.to_array(decoding.decode_image(image.copy(), 4 if header.alpha else 1 if header.gray else 3))
    if not isinstance(image, Tensor | np.ndarray):
        kind = type(image).__name__
        raise UserError(f"Item {index} of `data` holds a {kind}. Return a PIL image, a tensor or an array first.")
    is_tensor = isinstance(image, Tensor)
    array = np.asarray(image.detach().cpu() if isinstance(image, Tensor) else image)
    if array.ndim == 2:
        return array[..., None]
    for axis in ((0, 2) if is_tensor else (2, 0)) if array.ndim == 3 else ():  # Each library's convention first.
        if array.shape[axis] in (1, 3, 4):
            return np.moveaxis(array, axis, 2)
    raise UserError(
        f"Item {index} of `data` has the shape {list(array.shape)}. Return one image of 1, 3 or 4 channels."
    )


def choose_value_range(minimum: float, maximum: float, is_float: bool) -> Range:
    """The range from black to white, for a whole data set with these extremes."""
    for low, high in FLOAT_RANGES if is_float else [(0, 255)]:
        margin = OVERSHOOT * (high - low) * is_float
        if low - margin <= minimum and maximum <= high + margin and (high == 1 or not is_float or maximum > 16):
            return low, high
    raise UserError(
        f"The values of `data` span {minimum:g} to {maximum:g}. Return images in 0..1, -1..1 or 0..255, "
        "without normalizing by a mean and a standard deviation."
    )


def build_labels(items: TorchDataset, values: Sequence[Any]) -> Labels:
    """From class indices, class names or vectors. Indices are named by the attribute `classes`, as in torchvision."""
    if all(isinstance(value, str) for value in values):
        return index_class_names(values, numeric_order=True)
    try:
        array = np.array(values, np.float64)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.ndim == 2 and 0 < array.shape[1] <= MAX_LABEL_WIDTH and np.isfinite(array).all():
        return Labels(array.astype(np.float32), array.shape[1])
    if array.ndim != 1 or not ((array >= 0) & (array < MAX_LABEL_WIDTH) & (array == array.round())).all():
        raise UserError(
            f"The items of `data` have no usable labels; the first is {values[0]!r:.60}. Return (image, label) pairs "
            f"with class indices below {MAX_LABEL_WIDTH}, class names or vectors of one length, or omit `cond`."
        )
    names = getattr(getattr(items, "dataset", items), "classes", ())  # A `Subset` wraps the data set.
    width = int(array.max()) + 1
    class_names = tuple(map(str, names[:width])) if len(names) >= width else ()
    return Labels(array.astype(np.int64), width, class_names).drop_empty_classes()
