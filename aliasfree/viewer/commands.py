"""The shell command that generates a displayed image. It needs no file but the checkpoints and the directions."""

import shlex
import shutil
import sys
from collections.abc import Iterable

from aliasfree import defaults
from aliasfree.viewer.renderer import Renderer
from aliasfree.viewer.requests import RenderRequest


def format_command(renderer: Renderer, request: RenderRequest) -> str:
    """Its output directory is named after the image, so that it never refuses to replace another's."""
    program = ["aliasfree"] if shutil.which("aliasfree") else [sys.executable, "-m", "aliasfree_cli"]
    directory, commands = f"{defaults.OUTDIR}/{request.format_file_stem()}", []
    network = str(renderer.paths[0])
    if blend := request.blend:
        network = f"{directory}/blend.safetensors"
        flags = [*(f"--network={path}" for path in renderer.paths), f"--weight={blend.weight}"]
        commands.append(
            ["blend", *flags, *[f"--depth={blend.depth}"] * (blend.depth is not None), f"--output={network}"]
        )
    commands.append(
        ["gen-images", f"--network={network}", *_list_image_flags(renderer, request), f"--outdir={directory}"]
    )
    return " && ".join(shlex.join([*program, *command]) for command in commands)


def _list_image_flags(renderer: Renderer, request: RenderRequest) -> list[str]:
    latent, transform, canvas = request.latent, request.transform, renderer.get_canvas(request)
    weights, label = latent.compute_seed_weights(), renderer.format_label(latent)
    flags = [f"--seeds={_join_values(weights)}"]
    flags += [f"--weights={_join_values(weights.values())}"] if len(weights) > 1 else []
    flags += [f"--trunc={latent.trunc}"] if latent.trunc != 1 else []
    flags += [f"--class={label}"] if label else []
    if latent.mixed_styles:
        flags += [f"--mix-seed={latent.mix_seed}", f"--mix-styles={_join_values(latent.mixed_styles)}"]
    flags += [f"--directions={renderer.direction_source}"] if latent.edits and renderer.direction_source else []
    for index, amount, styles in latent.edits:
        flags.append(f"--edit={index}:{amount}" + (f":{_join_values(styles)}" if styles else ""))
    flags += ["--anchor"] * latent.anchor
    flags += [f"--translate={transform.x},{transform.y}"] if transform.x or transform.y else []
    flags += [f"--rotate={transform.angle}"] if transform.angle else []
    return flags + ([f"--canvas={canvas[1]}x{canvas[0]}"] if canvas else [])


def _join_values(values: Iterable[float]) -> str:
    return ",".join(map(str, values))
