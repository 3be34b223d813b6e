"""Writes a directory for the Hugging Face Hub: a snapshot, samples and a model card."""

import re
from pathlib import Path

from aliasfree.checkpoints import export_checkpoint, locate_checkpoint
from aliasfree.checkpoints.naming import HUB_SNAPSHOT
from aliasfree.checkpoints.redaction import redact_provenance
from aliasfree.conditioning import format_class
from aliasfree.images import fill_grid, save_png
from aliasfree.info import COLOR_MODES, get_model_info
from aliasfree.model import BaseModel, Device, generate_images, load
from aliasfree.networks.sizes import format_size
from aliasfree.outputs import check_writable, create_directory
from aliasfree.parameters import Location, parse_path
from dnnlib.errors import UserError
from dnnlib.files import check_replaceable, staged_path
from dnnlib.validation import validate_arguments

MODEL_CARD, SAMPLES = "README.md", "samples.png"
SAMPLES_WIDTH, MAX_LISTED_CLASSES = 1024, 100


def list_hub_files(directory: Path) -> list[Path]:
    return [directory / name for name in (HUB_SNAPSHOT, SAMPLES, MODEL_CARD)]


@validate_arguments
def export_hub_directory(
    network: Location, output: Location, *, generator_only: bool = False, overwrite: bool = False, device: Device = None
) -> Path:
    """Write `list_hub_files(output)`, and return the directory. Its other files, such as `.git`, are not touched."""
    checkpoint, directory = locate_checkpoint(network), parse_path(output)
    snapshot_path, samples_path, card_path = paths = list_hub_files(directory)
    for path in paths:
        check_writable(path)
        check_replaceable(path, overwrite)
    if checkpoint.resolve() in (snapshot_path.resolve(), directory.resolve()):
        raise UserError(f"{directory} holds the checkpoint that is read. Choose another `output`.")
    model = load(checkpoint, device)
    with (
        create_directory(directory),
        staged_path(snapshot_path) as snapshot_file,
        staged_path(samples_path) as samples_file,
        staged_path(card_path) as card_file,
    ):
        _save_samples(model, samples_file)
        export_checkpoint(checkpoint, snapshot_file, generator_only=generator_only)
        scores = get_model_info(checkpoint)["scores"]
        card_file.write_text(_format_model_card(model, directory.resolve().name, scores), encoding="utf-8")
    return directory


def _save_samples(model: BaseModel, path: Path) -> None:
    """The seeds from 0, with the classes in turn."""
    G = model.G
    columns = min(max(SAMPLES_WIDTH // G.img_size[1], 3), 8)
    rows = max(columns // 2, 2)
    labels = (_get_sample_label(model, seed) for seed in range(rows * columns))
    images = (next(generate_images(model, seed, label=label)) for seed, label in enumerate(labels))
    save_png(fill_grid(images, rows, columns, G.img_size, G.img_channels), path, contact_sheet=True)


def _get_sample_label(model: BaseModel, seed: int) -> str | None:
    c_dim, provenance = model.G.c_dim, model.provenance
    if provenance.vector_labels:
        return ",".join("0" * c_dim)
    return format_class(seed % c_dim, c_dim, provenance.class_names) if c_dim else None


def _format_model_card(model: BaseModel, name: str, scores: dict[str, float]) -> str:
    G, provenance = model.G, redact_provenance(model.provenance)
    class_names = provenance.class_names[:MAX_LISTED_CLASSES] or [str(G.c_dim)] * bool(G.c_dim)
    properties = {
        "Model": G.config.preset,
        "Images": f"{format_size(G.img_size)} {COLOR_MODES[G.img_channels]}",
        "Label length" if provenance.vector_labels else "Classes": ", ".join(class_names),
        "Trained for": provenance.kimg and f"{provenance.kimg:g} kimg",
        "Made from": ", ".join(provenance.ancestors),
        **{key: f"{value:.4g}" for key, value in scores.items()},
    }
    rows = [f"| {_escape_markdown(key)} | {_escape_markdown(value)} |" for key, value in properties.items() if value]
    label = _get_sample_label(model, 0) if provenance.vector_labels else "#0" if G.c_dim else None
    lines = [
        "---",
        "library_name: aliasfree",
        "pipeline_tag: unconditional-image-generation",
        f"tags: [{'gan' if G.config.has_mapping else 'diffusion'}]",
        "---",
        f"\n# {_escape_markdown(name)}",
        f"\n![Samples]({SAMPLES})",
        "\nThe samples are the first seeds, without truncation or selection.",
        "\n| property | value |\n| --- | --- |",
        *rows,
        "\n## Use\n\n```sh",
        "aliasfree gen-images --network=hf://OWNER/NAME --seeds=0-9" + (f" --class='{label}'" if label else ""),
        "```",
        "\nThe licences of the training data, and of any model that this one was made from, apply to it.\n",
    ]
    return "\n".join(lines)


def _escape_markdown(text: str) -> str:
    """A character reference is literal text in Markdown, in a table and in HTML."""
    return re.sub(r"[^\w ,.()-]|(?<!\w)_|_(?!\w)", lambda match: f"&#{ord(match[0])};", text)
