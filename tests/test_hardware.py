import pytest
import torch

from dnnlib import UserError
from torch_utils import devices
from training.components.memory import estimate_memory
from training.components.updater import build_updater
from training.config.parallel import resolve_parallel_config
from training.config.presets import load_options
from training.config.resolution import resolve_config


def resolve_options(**values):
    options = load_options(values)
    return resolve_parallel_config(options.hardware, options.optimizer.batch, options.recipe)


@pytest.fixture
def gpus(monkeypatch):
    def mock_gpus(count, gigabytes=80):
        monkeypatch.setattr(
            devices, "select_device", lambda name: torch.device(name if name and ":" in name else "cuda:0")
        )
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr(devices, "get_usable_memory", lambda device: gigabytes << 30)

    return mock_gpus


@pytest.mark.parametrize(
    ("available", "requested", "expected"),
    [
        (8, {}, (8, 32)),
        (3, {}, (3, 36)),
        (16, {}, (16, 64)),
        (8, {"batch": 16}, (4, 16)),
        (3, {"batch": 32}, (2, 32)),
        (8, {"device": "cuda:2"}, (1, 32)),
        (8, {"gpus": 2}, (2, 32)),
    ],
)
def test_gpus_and_batch(available, requested, expected, gpus):
    gpus(available)
    assert resolve_options(**requested)[1:3] == expected


def test_too_many_gpus_are_refused(gpus):
    gpus(2)
    with pytest.raises(UserError, match="there are 2"):
        resolve_options(gpus=4)


def test_micro_batch_shrinks_with_the_memory(gpus):
    sizes = []
    for gigabytes in (192, 48, 4):
        gpus(1, gigabytes)
        sizes.append(resolve_config(load_options({"data": ""}), (1024, 1024), 3, 0).hardware.batch_gpu)
    assert sizes == [32, 8, 4]


@pytest.mark.parametrize("cfg", ["stylegan3-t", "stylegan3-r"])
def test_memory_estimate_covers_saved_tensors(cfg):
    options = load_options({"cfg": cfg, "data": "", "device": "cpu", "batch": 4, "cbase": 1024, "cmax": 32, "p": 1})
    config = resolve_config(options, (64, 64), 3, 0)
    updater, saved = build_updater(config, None, torch.device("cpu")), {}
    batch = updater.split_batch(torch.randint(256, (4, 64, 64, 3)).byte(), torch.zeros(4, 0), 0)

    def record_tensor(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        updater.compute_gradients(updater.objective.phases[0], batch)
    assert (
        1
        < 4
        * estimate_memory(config.G, config.D, config.recipe, updater.device, None).bytes_per_image
        / sum(saved.values())
        < 2
    )
