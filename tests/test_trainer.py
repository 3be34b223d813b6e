import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from aliasfree import load_snapshot
from aliasfree.checkpoints.container import select_prefix
from aliasfree.data import Labels
from aliasfree.generation import draw_latents
from torch_utils import devices
from torch_utils.modules import list_mutable_buffers
from training import RecipeContext
from training.components.augment import controller
from training.components.loader import Batch, get_item_index
from training.components.optimizer import Optimizer
from training.components.updater import Updater, build_updater
from training.config.presets import load_options
from training.config.resolution import resolve_config
from training.recipes.objective import Adam, Loss, MicroBatch, Phase

from support import CHECKPOINTS, DATA, compute_error, load_reference, make_one_hot, write_preset


@pytest.fixture
def build_config(tmp_path):
    def build(c_dim=0, preset=None, **flags):
        cfg = write_preset(tmp_path, **preset or {}).removeprefix("--cfg=")
        return resolve_config(load_options({"cfg": cfg, "data": "", "aug": "noaug", **flags}), (16, 16), 3, c_dim)

    return build


def make_random_batch(config):
    pixels = torch.randint(256, (config.optimizer.batch, 16, 16, 3), dtype=torch.uint8)
    return Batch(pixels, make_one_hot([0] * config.optimizer.batch, config.G.c_dim))


def build_cpu_updater(config):
    return build_updater(config, None, torch.device("cpu"))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_gradients_and_running_averages_match_the_reference(name, path, build_config):
    snapshot, expected = load_snapshot(DATA / f"{name}.pkl"), load_reference(name)
    G, D = snapshot.G.requires_grad_(), snapshot.D.requires_grad_()
    for layer in D.list_freezable_layers()[: 2 if "freezed" in name else 0]:
        layer.requires_grad_(False)
    config = build_config(gamma=2, blur_sigma=2 if "-r-" in name else 0, r1_interval=1)
    objective, c = config.recipe.build(RecipeContext(G, D, config, None)), make_one_hot([0, 1, 2, 1], G.c_dim)
    objective.draw_latents = lambda *_: {"z": draw_latents(range(10, 14), G.z_dim), "c": c}
    updater, before = Updater(objective, config), copy.deepcopy(G.state_dict())

    for label, index in (("Gmain", 0), ("Dreg", 2), ("Dmain", 1)):
        phase = objective.phases[index]
        batch = MicroBatch(expected["real"].permute(0, 2, 3, 1), c, None, 0)
        actual = select_prefix(updater.compute_gradients(phase, [batch])[0], phase.network)
        expected_gradients = {
            key.split("/")[2]: value for key, value in expected.items() if key.startswith(f"grad/{label}/")
        }
        assert actual.keys() <= expected_gradients.keys()
        for key, gradient in expected_gradients.items():
            assert compute_error(actual.get(key, torch.zeros_like(gradient)), gradient) < 1e-3, (label, key)

    averages = {key.split("/")[1]: value for key, value in expected.items() if key.startswith("after_Dmain/")}
    assert len(averages) == len([*list_mutable_buffers(objective.networks), *objective.get_running_statistics()])
    for key, value in averages.items():
        assert compute_error(G.state_dict()[key] - before[key], value - before[key]) < 2e-3, key


def test_stylegan_recipe_defaults(build_config):
    config = build_config(preset={"base": "stylegan3-r"}, batch=64)
    assert (config.optimizer.ema_kimg, config.recipe.blur_kimg, config.recipe.blur_sigma) == (20, 400, 10)
    assert (config.G.channel_max, config.D.channel_max, config.G.conv_kernel) == (16, 8, 1)
    assert config.G.magnitude_ema_beta == pytest.approx(0.5 ** (64 / 20000))
    G, D = (optimizer.settings for optimizer in build_cpu_updater(config).optimizers.values())
    assert G == (0.0025, (0, 0.99))
    assert (D.lr, D.betas[1]) == pytest.approx((0.002 * 16 / 17, 0.99 ** (16 / 17)))
    assert build_config(fp32=True).G.conv_clamp is None and build_config(fp32=True).D.num_fp16_res == 0


@pytest.mark.parametrize(("side", "gamma"), [(128, 0.5), (256, 2), (512, 8), (1024, 32)])
def test_default_gamma_is_the_recommended_one(side, gamma):
    assert (
        resolve_config(load_options({"data": "", "batch": 32, "device": "cpu"}), (side, side), 3, 0).recipe.gamma
        == gamma
    )


def test_r1_is_lazy(build_config):
    updater = build_cpu_updater(config := build_config())
    for _ in range(17):
        updater.step(make_random_batch(config))
    updater.stats.reduce_pending()
    summary = updater.stats.pop_summary()
    assert (summary["Loss/r1_penalty"]["num"], summary["Loss/D/loss"]["num"]) == (2 * 4, 17 * 4)


def test_micro_batches_are_averaged_weighted_and_sanitized(build_config):
    updater = build_cpu_updater(build_config())
    bias = updater.objective.D.b4.fc.bias
    slopes = torch.tensor([1, torch.nan, torch.inf, -torch.inf, 0, 0, 0, 0])

    def compute_loss(inputs):
        return Loss((bias * slopes).sum() * inputs["size"], {"size": inputs["size"]})

    phase = Phase("test", "D", lambda size: {"size": torch.tensor(size)}, compute_loss, 16)
    gradients, _ = updater.compute_gradients(phase, [1, 3])
    assert gradients["D.b4.fc.bias"][:4].tolist() == [32, 0, 1e5, -1e5]


@pytest.mark.parametrize("betas", [(0.0, 0.99), (0.9, 0.999)])
def test_optimizer_is_pytorchs_adam(betas):
    actual = torch.nn.Linear(5, 3)
    expected = copy.deepcopy(actual)
    optimizers = Optimizer(actual, Adam(0.1, betas)), torch.optim.Adam(expected.parameters(), 0.1, betas)
    for step in range(5):
        expected.weight.grad, expected.bias.grad = torch.randn(3, 5), torch.randn(3) if step % 2 else None
        optimizers[0].step({name: p.grad for name, p in expected.named_parameters() if p.grad is not None})
        optimizers[1].step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize(("image_count", "half_life"), [(0, 1e-9), (400, 20), (10**6, 1250)])
def test_ema_half_life(image_count, half_life, build_config):
    updater = build_cpu_updater(config := build_config(glr=0.5, magnitude_kimg=0.004))
    G, updater.iteration = updater.objective.G, image_count // 4
    before = G.synthesis.input.weight.clone()
    updater.step(make_random_batch(config))
    moved, followed = G.synthesis.input.weight - before, updater.ema.G.synthesis.input.weight - before
    assert compute_error(followed, moved * (1 - 0.5 ** (4 / half_life))) < 1e-3
    for name, initial in (("mapping.w_avg", 0), (f"synthesis.{G.synthesis.layer_names[1]}.magnitude_ema", 1)):
        current, average = (network.get_buffer(name) for network in (G, updater.ema.G))
        assert (current != initial).all()
        torch.testing.assert_close(average, initial + (current - initial) * (1 - 0.5 ** (4 / half_life)))


def test_frozen_layers_are_unchanged(build_config):
    updater = build_cpu_updater(config := build_config(freezed=5))
    before = copy.deepcopy(updater.objective.D.state_dict())
    updater.step(make_random_batch(config))
    after = updater.objective.D.state_dict()
    frozen = [key.removesuffix(".weight") for key in before if key.endswith("weight") and before[key].equal(after[key])]
    assert frozen == ["b16.fromrgb", "b16.conv0", "b16.conv1", "b16.skip", "b8.conv0"]


def test_every_epoch_is_a_new_shuffle():
    epochs = [[get_item_index(50 * epoch + offset, 50, seed=3) for offset in range(50)] for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(50)) and epochs[0] != epochs[1]


class SingleDeviceMode(TorchDispatchMode):
    """Rejects what a GPU would: tensors of two devices in one op. A read of a meta tensor fails by itself."""

    def __init__(self):
        super().__init__()
        self.kernel_types = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.ndim}) <= 1, op
        if op.namespace == "aliasfree":
            self.kernel_types.add(tensors[0].dtype)
        return None if op.__name__.startswith("_amp_") else op(*args, **kwargs or {})  # The meta device lacks those.


@pytest.mark.parametrize("base", ["stylegan3-t", "stylegan3-r", "stylegan2"])
def test_iterations_neither_mix_devices_nor_synchronize(base, build_config, monkeypatch):
    """The only values that reach the host are ADA's signs, whose copy started a whole interval earlier."""
    copies, updater = [], None

    class RecordedCopy:
        def __init__(self, tensor):
            self.start, self.is_read = updater.iteration if updater else -1, False
            copies.append(self)

        def result(self):
            self.age, self.is_read = updater.iteration - self.start, True
            return torch.ones(2)

    monkeypatch.setattr(controller, "AsyncHostCopy", RecordedCopy)
    config = build_config(c_dim=3, preset={"base": base}, aug="ada", p=0.3, precision="fp16")
    updater = build_updater(config, Labels(torch.arange(3).numpy(), 3), torch.device("meta"))
    batch = make_random_batch(config)
    with devices.precision("fp16"), SingleDeviceMode() as mode:
        for _ in range(iteration_count := 2 * controller.INTERVAL + 1):
            updater.step(batch)
    assert [entry.age for entry in copies if entry.is_read] == [controller.INTERVAL] * 2
    assert (
        mode.kernel_types == (set() if base == "stylegan2" else {torch.float16})
        and updater.image_count == 4 * iteration_count
    )
