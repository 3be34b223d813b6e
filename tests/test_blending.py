import copy

import pytest
import torch

from aliasfree import Generator, GeneratorConfig, Snapshot, blend_models, load, save_snapshot
from dnnlib import UserError

from support import DATA, TINY, get_error_line, run_command


def create_descendant(G):
    child = copy.deepcopy(G)
    for parameter in child.parameters():
        parameter.data += 0.5 * torch.randn_like(parameter)
    return child


def get_shares(first, second, blend):
    """The second's share in each parameter."""
    triples = zip(first.named_parameters(), second.parameters(), blend.parameters(), strict=True)
    return {name: round(((c - a).norm() / (b - a).norm()).item(), 3) for (name, a), b, c in triples}


@pytest.mark.parametrize("name", ["stylegan3-t-64", "stylegan2-64"])
def test_depth_switches_the_layers_that_read_those_styles(name):
    first = load(DATA / f"{name}.pkl", "cpu").G
    second = create_descendant(first)
    assert set(get_shares(first, second, blend_models(first, second, weight=0.25).G).values()) == {0.25}
    shares = get_shares(first, second, blend_models(first, second, depth=4).G)
    ws, indices = torch.arange(first.num_ws).float()[None, :, None].expand(1, -1, first.w_dim), {}
    for key, module in first.named_modules():
        if key.endswith("affine"):  # Each records the index of the w that it reads.
            module.register_forward_pre_hook(lambda _, inputs, key=key: indices.update({key: int(inputs[0][0, 0])}))
    first.synthesis(ws)
    for key, index in indices.items():
        expected = {3: 0.25, 4: 0.75}.get(index, float(index > 4))
        assert shares[f"{key}.weight"] == shares[key.replace("affine", "weight")] == expected
    assert len(indices) >= first.num_ws and shares["mapping.fc0.weight"] == 0
    assert set(get_shares(first, second, blend_models(first, second, depth=4, softness=0).G).values()) == {0, 1}


def test_command_saves_a_blend_that_names_its_parents(tmp_path):
    second = create_descendant(load(DATA / "stylegan3-t-64.pkl", "cpu").G)
    save_snapshot(Snapshot(second), path := tmp_path / "second.safetensors")
    command = ["blend", f"--network={DATA}/stylegan3-t-64.pkl", f"--network={path}"]
    run_command(*command, "--weight=1", f"--output={tmp_path}/blend.safetensors")
    blend = load(tmp_path / "blend.safetensors", "cpu")
    torch.testing.assert_close(blend.G.state_dict(), second.state_dict())
    assert blend.provenance.ancestors == ("stylegan3-t-64.pkl", "second.safetensors")
    assert "is an input" in get_error_line(*command, f"--output={path}", "--overwrite")
    assert "twice" in get_error_line(*command[:2], f"--output={path}")


def test_unrelated_and_different_models_are_named():
    def create_generator(**settings):
        return Generator(GeneratorConfig(**{"img_size": (16, 16), **TINY, **settings}))

    first = create_generator()
    for second, options, message in (
        (create_generator(), {}, "share no ancestor"),
        (create_generator(img_size=(32, 32)), {}, r"img_size is \(16, 16\) and \(32, 32\)"),
        (DATA / "stylegan2-64.pkl", {}, "model is stylegan3-t and stylegan2. Blend"),
        (create_generator(c_dim=2), {}, "c_dim is 0 and 2. Give `depth`"),
        (first, {"depth": 9}, "from 0 to 5"),
        (first, {"softness": 1}, "Give `depth`"),
    ):
        with pytest.raises(UserError, match=message):
            blend_models(first, second, **options)
    assert blend_models(first, create_generator(c_dim=2), depth=2, allow_unrelated=True).G.c_dim == 0
