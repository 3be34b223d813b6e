"""Data set conversion from Python. `aliasfree dataset-tool` is a thin layer over it."""

from pathlib import Path

from pydantic import PositiveInt

from aliasfree.data.destination import check_destination
from aliasfree.data.preparation import write_dataset
from aliasfree.data.resizing import get_output_size
from aliasfree.defaults import DEFAULT_ALPHA, AlphaMode, Transform
from aliasfree.networks.sizes import check_size, parse_size
from aliasfree.parameters import FrameRate
from dnnlib.errors import UserError
from dnnlib.files import check_replaceable
from dnnlib.urls import PathSource, parse_local_path
from dnnlib.validation import validate_arguments


@validate_arguments
def convert_dataset(
    source: PathSource,
    dest: PathSource,
    *,
    resolution: int | str | None = None,
    transform: Transform | None = None,
    alpha: AlphaMode = DEFAULT_ALPHA,
    max_images: PositiveInt | None = None,
    zip_encoding: str | None = None,
    fps: FrameRate | None = None,
    overwrite: bool = False,
) -> Path:
    """Convert images to a data set of one size in StyleGAN3's layout, and return its path.

    Args:
        source: A directory, zip or tar of images, an LMDB database, a video, or CIFAR-10's or MNIST's file. Labels
            come from its `dataset.json` or its subdirectories.
        dest: The `.zip` or the directory, which is written atomically.
        resolution: The side of a square, or `"WIDTHxHEIGHT"`. If None, the images must have one size.
        transform: How to crop the images. If None, they are stretched.
        alpha: Whether to composite transparency on white, or to keep it as a fourth channel.
        max_images: The size of a fixed random sample, which is proportional to the class sizes.
        zip_encoding: The code page of a zip's file names, such as `"cp932"`.
        fps: How many frames to take from each second of a video. If None, all.
        overwrite: Replace an existing zip or converted directory. The source and other directories are never replaced.
    """
    source_path, dest_path = parse_local_path(source), parse_local_path(dest)
    size = None if resolution is None else parse_size(str(resolution))
    if transform and not size:
        raise UserError(f"`transform={transform}` needs a size, such as `resolution=512x512`.")
    if size and transform == "center-crop-wide" and size[0] > size[1]:
        raise UserError("`transform=center-crop-wide` needs a `resolution` whose height is at most its width.")
    if size:
        check_size(get_output_size(size, transform))
    check_destination(dest_path, source_path)
    check_replaceable(dest_path, overwrite)
    write_dataset(
        source_path,
        dest_path,
        size=size,
        transform=transform,
        keep_alpha=alpha == "keep",
        max_images=max_images,
        zip_encoding=zip_encoding,
        fps=fps,
        overwrite=overwrite,
    )
    return dest_path
