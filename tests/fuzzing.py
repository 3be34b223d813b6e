"""A mutation fuzzer for the checkpoint readers. For a long run: `python tests/fuzzing.py SEED CASE_COUNT`."""

import copy
import io
import json
import math
import pickle
import pickletools
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter, OrderedDict
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from aliasfree import Snapshot, load_snapshot, save_snapshot
from aliasfree.checkpoints import Provenance, exporting
from aliasfree.checkpoints.integrity import check_integrity
from aliasfree.checkpoints.pickle_interpreter import OpaqueObject
from aliasfree.checkpoints.unpickle import PickledModule, unpickle
from aliasfree.extractors.files import read_tensors
from aliasfree.families import DiffusionConfig, GeneratorConfig, StyleGAN2Config
from aliasfree.networks import Denoiser, Discriminator, DiscriminatorConfig, Generator
from aliasfree.networks.denoiser import design_unet
from dnnlib import UserError

CPU_SECONDS, EXTRA_BYTES = 10, 1 << 30  # Limits for each case.
VALUES = [None, True, -1, 0, 1, 2, 3, 64, 1024, 8192, 2**31, 2**64, 10**150, 0.5, 1e-320, 1e308, math.inf, math.nan]
VALUES += ["", "text", "ddpm", "stylegan2", "\ud800", [], [0], [[1]], [8, 4096], [4096, 4096], [1] * 999, {}, {"a": {}}]


class Repickler(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, PickledModule):
            return exporting._PersistentRecord({"class_name": value.class_name, "state": value.state}).__reduce__()
        return (OrderedDict, ()) if isinstance(value, OpaqueObject) else NotImplemented


def create_corpus(path, *, with_diffusion):
    """Return (loader, mutator, valid bytes) triples. `path` is a scratch file."""
    torch.manual_seed(0)
    shared = {"img_size": (8, 8), "c_dim": 2, "channel_max": 2, "map_depth": 1}
    generators = [
        Generator(GeneratorConfig(**shared, z_dim=2, w_dim=2, num_layers=2, num_critical=1)),
        Generator(StyleGAN2Config(**shared, z_dim=2, w_dim=2)),
    ]
    provenance = Provenance(kimg=1, training_set_kwargs={"path": "data"}, class_names=("a", "b"))
    D, corpus = Discriminator(DiscriminatorConfig(**shared)), []
    for G in generators:
        snapshot = Snapshot(G, None, D, {"p": torch.zeros(())}, provenance)
        save_snapshot(snapshot, path)
        corpus += [(load_snapshot, mutate, path.read_bytes()) for mutate in (mutate_header, mutate_bytes)]
        exporting.save_pickle(snapshot, path)
        corpus += [(load_snapshot, mutate, path.read_bytes()) for mutate in (mutate_objects, mutate_opcodes)]
    if with_diffusion:
        save_snapshot(Snapshot(Denoiser(DiffusionConfig(img_size=(8, 8), unet=design_unet((8, 8), 64, 8)))), path)
        corpus.append((load_snapshot, mutate_header, path.read_bytes()))
    tensors = {"a": torch.ones(2, 3).t(), "b": torch.ones(2).half(), "c": torch.ones(2).to(torch.float8_e5m2)}
    for is_zip in (False, True):
        torch.save(tensors, path, _use_new_zipfile_serialization=is_zip)
        corpus += [(load, mutate_bytes, path.read_bytes()) for load in (read_tensors, check_integrity)]
    return corpus


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 8, 64])
        source = rng.randrange(len(data) + 1)
        choices = [rng.randbytes(length), b"\xff" * length, bytes(length), b"", data[source : source + length * 2]]
        data[start : start + length] = rng.choice(choices)
    return bytes(data if rng.random() < 0.9 else data[: rng.randrange(len(data) + 1)])


def mutate_opcodes(data, rng):
    offsets = [offset for _, _, offset in pickletools.genops(data)]
    opcodes = [data[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=True)]
    index, literal = rng.randrange(1, len(opcodes)), pickle.dumps(rng.choice(VALUES), 2)[2:-1]
    opcodes[index] = rng.choice([b"", literal, rng.choice(opcodes), mutate_bytes(opcodes[index], rng)])
    return b"".join(opcodes)


def mutate_objects(data, rng):
    contents = unpickle(io.BytesIO(data))
    mutate_tree(
        contents, rng, [*VALUES, torch.ones(2), torch.ones(2, dtype=torch.complex64), PickledModule("Generator", {})]
    )
    Repickler(buffer := io.BytesIO(), protocol=4).dump(contents)
    return buffer.getvalue()


def mutate_header(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    outer = json.loads(data[8:end])
    inner = json.loads(outer["__metadata__"]["aliasfree"])
    if mutates_inner := rng.random() < 0.85:
        for _ in range(rng.choice([1, 1, 2, 3])):
            mutate_tree(inner, rng, VALUES)
    text = rng.choices([json.dumps(inner), "[" * 10**5, "9" * 10**4], [98, 1, 1])[0]
    outer["__metadata__"]["aliasfree"] = text
    if not mutates_inner:
        mutate_tree(outer, rng, [*VALUES, "I32", "U32", "C64", "F4", "BOOL"])
    header = json.dumps(outer).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def mutate_tree(root, rng, values):
    """Replace, delete or rename one item at any depth."""
    slots, pending = [], [root]
    while pending:
        node = pending.pop()
        node = node.state if isinstance(node, PickledModule) else node
        keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        slots += [(node, key) for key in keys if not str(key).endswith(("hooks", "kwargs_called", "always_called"))]
        pending += [node[key] for key in keys]
    node, key = rng.choice(slots)
    if rng.random() < 0.85:
        node[key] = copy.deepcopy(rng.choice(values))
    elif isinstance(value := node.pop(key), dict) and isinstance(node, dict):
        node[rng.choice(["G", "D", "", "a.b", 1, None])] = value


@contextmanager
def limit_resources():
    import resource  # POSIX only.

    def raise_timeout(*_):
        raise TimeoutError(f"over {CPU_SECONDS} s of CPU time")

    previous_limits, previous_handler = (
        resource.getrlimit(resource.RLIMIT_AS),
        signal.signal(signal.SIGPROF, raise_timeout),
    )
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + EXTRA_BYTES, previous_limits[1]))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)
        resource.setrlimit(resource.RLIMIT_AS, previous_limits)


def run_case(corpus, seed, path):
    """Load one mutated file. Any exception other than `UserError` propagates."""
    load, mutate, data = corpus[seed % len(corpus)]
    path.unlink()  # A previous case may still map it.
    path.write_bytes(mutate(data, random.Random(seed)))
    with limit_resources(), suppress(UserError):
        load(path)


if __name__ == "__main__":
    first_seed, case_count = map(int, sys.argv[1:])
    failures = Counter()
    with tempfile.TemporaryDirectory() as directory:
        corpus = create_corpus(path := Path(directory, "case"), with_diffusion=True)
        for seed in range(first_seed, first_seed + case_count):
            try:
                run_case(corpus, seed, path)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                location = [
                    f"{frame.filename}:{frame.lineno}" for frame in frames if "site-packages" not in frame.filename
                ]
                failures[key := (type(error).__name__, location[-1])] += 1
                if failures[key] == 1:
                    print(f"seed {seed}: {key}: {error!r:.200}", flush=True)
    print(f"{case_count} cases, {failures.total()} failures")
    sys.exit(bool(failures))
