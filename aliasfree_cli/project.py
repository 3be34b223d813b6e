"""`aliasfree project`"""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aliasfree import defaults, parameters
from aliasfree_cli import options
from aliasfree_cli.command import Command
from aliasfree_cli.outputs import OutputJournal, protect_outputs

if TYPE_CHECKING:
    from aliasfree.projection import Projection


@click.command("project", cls=Command)
@options.network
@click.option(
    "--target",
    type=parameters.parse_path,
    required=True,
    metavar="PATH",
    help="The image to reproduce, or a directory of them.",
)
@options.build_flag(
    "--space",
    annotation=parameters.LatentSpace,
    default=defaults.PROJECTION_SPACE,
    help="With a w for each layer the match is closer; with one w it edits and mixes better.",
)
@options.build_flag(
    "--steps",
    "--num-steps",
    annotation=parameters.StepCount,
    default=defaults.PROJECTION_STEPS,
    help="Optimizer steps.",
)
@click.option(
    "--class", "class_name", metavar="CLASS", help="The class or label vector to start from.  [default: any class]"
)
@options.seed("Chooses the starting points.")
@options.switch("--save-video", "Also save a video of the search.")
@options.switch("--tune", "Also tune the model to these images, and save it as tuned.safetensors.")
@options.build_flag(
    "--tune-steps",
    annotation=parameters.StepCount,
    help=f"On each batch of images.  [default: {defaults.TUNING_STEPS}]",
)
@options.batch
@options.weights("--vgg16")
@options.outdir
@options.overwrite
@options.device
def main(
    network: str,
    target: Path,
    class_name: str | None,
    save_video: bool | None,
    tune: bool | None,
    tune_steps: int | None,
    batch: int | None,
    outdir: Path,
    device: str | None,
    space: str,
    steps: int,
    **arguments: Any,
) -> None:
    """Find the latent of an image, and save it for gen-images, gen-video and mix.

    \b
    aliasfree project --network=training-runs/00000-... --target=face.jpg
    aliasfree gen-video --network=training-runs/00000-... --seeds=0-2 --latents=out/face.npz
    aliasfree project --network=training-runs/00000-... --target=photos/ --tune
    """
    if not tune:
        options.refuse_flags("tune_steps", reason="needs --tune")

    from aliasfree import project_image, project_images, tune_model
    from aliasfree.targets import list_targets
    from aliasfree.tuning import check_tuning_count
    from aliasfree_cli.models import open_model

    targets, model_path = list_targets(target, outdir), outdir / "tuned.safetensors"
    if tune:
        check_tuning_count(len(targets))
    if len(targets) > 1:
        options.refuse_flags("save_video", reason="is for one image")
    suffixes = [
        ".npz",
        "-target.png",
        "-projected.png",
        *["-search.mp4"] * bool(save_video),
        *["-tuned.png"] * bool(tune),
    ]
    paths = [outdir / f"{name}{suffix}" for name in targets for suffix in suffixes] + [model_path] * bool(tune)
    with protect_outputs(paths, ignore=["save_video", "tune"]) as journal, ExitStack() as stack:
        model, images, pivots = open_model(network, device), list(targets.values()), []
        search: dict[str, Any] = {"space": space, "steps": steps, "label": class_name, **arguments}
        if save_video:
            video = stack.enter_context(journal.stage_output(outdir / f"{next(iter(targets))}-search.mp4"))
            projections = iter([project_image(model, images[0], video=video, **search)])
        else:
            projections = project_images(model, images, batch=batch, **search)
        for projection in projections:
            _save_projection(projection, outdir, journal)
            pivots += [projection] * bool(tune)
        if tune:
            tuning = tune_model(
                model, pivots, steps=tune_steps or defaults.TUNING_STEPS, label=class_name, batch=batch, **arguments
            )
            with journal.stage_output(model_path) as path:
                tuning.model.save(path)
            for projection in tuning.projections:
                with journal.stage_output(image_path := outdir / f"{projection.name}-tuned.png") as path:
                    projection.image.save(path)
                click.echo(f"Saved {image_path}, with {_format_scores(projection)}")
            click.echo(f"Saved {model_path}. Give it as --network, with the same latents.")


def _save_projection(projection: "Projection", outdir: Path, journal: OutputJournal) -> None:
    from aliasfree import save_latents

    with (
        journal.stage_output(path := outdir / f"{projection.name}.npz") as latents_path,
        journal.stage_output(outdir / f"{projection.name}-target.png") as target_path,
        journal.stage_output(outdir / f"{projection.name}-projected.png") as image_path,
    ):
        save_latents(projection.ws, latents_path)
        projection.target.save(target_path)
        projection.image.save(image_path)
    click.echo(f"Saved {path}, whose image has {_format_scores(projection)}")


def _format_scores(projection: "Projection") -> str:
    return f"a PSNR of {projection.psnr:.1f} dB and an LPIPS of {projection.lpips:.3f}"
