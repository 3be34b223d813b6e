"""`aliasfree cache`"""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import click

from aliasfree_cli.command import Command
from dnnlib import cache
from dnnlib.cache_entries import count_bytes
from dnnlib.files import get_cache_root


@click.command("cache", cls=Command)
@click.option("--prune", is_flag=True, help="Delete the least recently used entries that no process is using.")
@click.option("--max-size", metavar="SIZE", help="The size to prune to, such as 10GB, or 0.  [default: the limit]")
@click.option("--kind", type=click.Choice(cache.KINDS), help="List each entry of this kind, and prune only this kind.")
def main(prune: bool, max_size: str | None, kind: cache.Kind | None) -> None:
    """List or prune the cache of downloads, data sets, features and kernels.

    \b
    aliasfree cache
    aliasfree cache --prune --max-size=10GB
    aliasfree cache --prune --max-size=0 --kind=downloads
    """
    from rich.filesize import decimal as format_size

    if max_size is not None and not prune:
        raise click.UsageError("--max-size applies only with --prune. Add --prune, or leave --max-size out.")
    if prune:
        click.echo(f"Freed {format_size(cache.prune_cache(max_size, kind))}.")
    root, entries = get_cache_root(), cache.list_cache(kind)
    total_bytes = sum(entry.byte_count for entry in entries)
    click.echo(f"{root}: {format_size(total_bytes)}, with a limit of {format_size(cache.get_size_limit())}")
    if prune and total_bytes > cache.resolve_max_size(max_size):
        click.echo("The remaining entries are in use, or cannot be locked or deleted.")

    kinds = [kind] if kind else cache.KINDS
    if kind:
        groups = {entry.path.name: [entry] for entry in entries}
    else:
        groups = {name: [entry for entry in entries if entry.kind == name] for name in kinds}
    rows = [
        (
            name,
            str(len(group)),
            format_size(sum(entry.byte_count for entry in group)),
            f"{datetime.fromtimestamp(max(entry.last_used for entry in group)):%Y-%m-%d %H:%M}" if group else "",
        )
        for name, group in groups.items()
    ]
    _print_table(("name" if kind else "kind", "entries", "size", "last used"), rows)
    for name in kinds:
        if other_bytes := _count_other_bytes(root / name, {entry.path for entry in entries}):
            click.echo(f"{root / name} also has {format_size(other_bytes)} of other files, which are never pruned.")


def _count_other_bytes(directory: Path, entry_paths: set[Path]) -> int:
    return sum(count_bytes(path) for path in directory.glob("[!.]*") if path not in entry_paths)


def _print_table(columns: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        Column(columns[0]), *(Column(name, justify="right") for name in columns[1:]), box=None, pad_edge=False
    )
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, width=160).print(table)
