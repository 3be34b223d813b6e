"""Describes a checkpoint as JSON values or as text."""

import json
from pathlib import Path
from typing import Any

from aliasfree.checkpoints import Snapshot, runs
from aliasfree.checkpoints.loading import open_checkpoint
from aliasfree.families import FamilyConfig
from aliasfree.networks.sizes import format_size
from aliasfree.parameters import Location
from dnnlib.console import escape_line, format_table
from dnnlib.validation import validate_value

COLOR_MODES = {1: "gray", 3: "RGB", 4: "RGBA"}


def get_model_info(source: Snapshot | Location) -> dict[str, Any]:
    """Return every setting of a checkpoint as strict JSON values: a number that is not finite becomes None."""
    return _collect_info(*_resolve_snapshot(source))


def _collect_info(snapshot: Snapshot, path: Path | None) -> dict[str, Any]:
    networks, p = snapshot.get_networks(), snapshot.augment_pipe.get("p")
    values = {
        "model": snapshot.G_ema.config.preset,
        "num_ws": getattr(snapshot.G_ema, "num_ws", None),
        "parameters": {name: sum(p.numel() for p in network.parameters()) for name, network in networks.items()},
        "configs": {name: network.config.model_dump(mode="json") for name, network in networks.items()},
        "omitted": snapshot.omitted,
        "augment_p": float(p) if p is not None and p.numel() == 1 else None,
        **snapshot.provenance.model_dump(mode="json"),
        **_collect_run_info(path),
    }
    return dict(json.loads(json.dumps(values), parse_constant=lambda _: None))


def _collect_run_info(path: Path | None) -> dict[str, Any]:
    """The file, its scores, and the best snapshot in its directory."""
    scores, best = (runs.read_scores(path.parent), runs.find_best_snapshot(path.parent)) if path else ({}, None)
    return {
        "file": path and str(path),
        "scores": runs.get_snapshot_scores(scores, path) if path else {},
        "best_file": best and str(best),
        "best_scores": runs.get_snapshot_scores(scores, best) if best else {},
    }


def describe_model(source: Snapshot | Location) -> str:
    """Return a summary of a checkpoint and a table of its layers."""
    snapshot, path = _resolve_snapshot(source)
    info, G = _collect_info(snapshot, path), snapshot.G_ema.config
    names, data = info["class_names"], info["training_set_kwargs"] or {}
    rows = {
        "File": info["file"],
        **G.format_properties(),
        "Images": f"{format_size(G.img_size)} {COLOR_MODES[G.img_channels]}",
        "Labels": info["vector_labels"] and f"vectors of length {G.c_dim}",
        "Classes": not info["vector_labels"]
        and f"{G.c_dim or 'none'}" + (f": {', '.join(names[:50])}{', ...' * (len(names) > 50)}" if names else ""),
        "Parameters": ", ".join(f"{name} {count:,}" for name, count in info["parameters"].items()),
        "Not usable": "; ".join(info["omitted"].values()),
        "Trained for": info["kimg"] is not None and f"{info['kimg']:g} kimg",
        "Data": data.get("path") and f"{data['path']}{', mirrored' * bool(data.get('xflip'))}",
        "ADA's p": info["augment_p"] is not None and f"{info['augment_p']:.3f}",
        "Tuned from": ", then ".join(info["ancestors"]),
        "Scores": _format_scores(info["scores"]),
        "Best": info["best_file"]
        and f"{Path(info['best_file']).name}: {_format_scores(info['best_scores'])}".rstrip(": "),
    }
    lines = [f"{name + ':':<13}{escape_line(value)}" for name, value in rows.items() if value]
    return "\n".join([*lines, "", format_layer_table(G)])


def format_layer_table(config: FamilyConfig) -> str:
    """A table of the generator's layers."""
    return format_table(config.list_layer_rows())


def _format_scores(scores: dict[str, float]) -> str:
    return "; ".join(f"{name} {value:.4g}" for name, value in scores.items())


def _resolve_snapshot(source: Snapshot | Location) -> tuple[Snapshot, Path | None]:
    if isinstance(source, Snapshot):
        return source, None
    return open_checkpoint(validate_value("source", source, Location))
