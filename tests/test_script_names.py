"""The names that scripts written for NVlabs/stylegan3 use."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dnnlib
import legacy
from aliasfree import load_generator, load_snapshot
from dnnlib import UserError
from torch_utils import misc, persistence
from training import networks_stylegan2, networks_stylegan3

from script_cases import compute_cases
from support import CHECKPOINTS, DATA, ROOT, STYLEGAN2, compute_error, load_reference


def test_ops_match_the_reference():
    torch.testing.assert_close(compute_cases(), load_reference("script-helpers"), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", [*CHECKPOINTS, *STYLEGAN2])
def test_pickle_load_gives_our_networks(name):
    """The source code in these files raises an error."""
    contents = pickle.loads((DATA / f"{name}.pkl").read_bytes())
    for key, network in load_snapshot(DATA / f"{name}.pkl").get_networks().items():
        assert contents[key].config == network.config
        torch.testing.assert_close(contents[key].state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [*CHECKPOINTS, *STYLEGAN2])
def test_networks_are_rebuilt_from_their_arguments(name):
    snapshot, module = (
        load_snapshot(DATA / f"{name}.pkl"),
        networks_stylegan2 if name in STYLEGAN2 else networks_stylegan3,
    )
    for source, network_class in ((snapshot.G_ema, module.Generator), (snapshot.D, networks_stylegan2.Discriminator)):
        network = network_class(*source.init_args, **source.init_kwargs)
        misc.copy_params_and_buffers(source, network, require_all=True)
        assert network.config == source.config
        torch.testing.assert_close(network.state_dict(), source.state_dict())


def test_constructor_takes_nvidias_arguments_and_layers_describe_themselves(tmp_path):
    G = networks_stylegan3.Generator(8, 2, 8, 16, 3, {"num_layers": 1}, channel_base=64, channel_max=8)
    layer, source = G.synthesis.L1_36_8, G.synthesis.input
    assert (layer.in_size.tolist(), layer.padding, layer.up_taps, layer.is_torgb) == ([36, 36], [9, 8, 9, 8], 12, False)
    assert (source.bandwidth, source.sampling_rate, source.channels, layer.affine.out_features) == (2, 16, 8, 8)
    with pytest.raises(UserError, match="`size` would have no effect"):
        source.size = [50, 36]
    with pytest.raises(UserError, match="unknown key 'channels'"):
        networks_stylegan3.Generator(8, 0, 8, 16, 3, channels=1)
    torch.save({"G_ema": G}, tmp_path / "G.pt")
    assert load_generator(tmp_path / "G.pt").mapping.num_layers == 1


def test_draggan_gets_the_features_of_each_block():
    G = networks_stylegan2.Generator(4, 0, 4, 16, 3, channel_base=64)
    ws = G.mapping(z := torch.randn(1, 4))
    image, features = G(ws, None, truncation_psi=0.7, noise_mode="const", input_is_w=True, return_feature=True)
    expected = dict(G.synthesis.features(ws))
    torch.testing.assert_close(features, [expected[f"b{side}.conv1"] for side in (4, 8, 16)])
    assert compute_error(image, G(z, None, noise_mode="const")) < 1e-5


def test_force_fp16_sets_the_precision():
    contents = legacy.load_network_pkl(DATA / "rosinality.pt", force_fp16=True, custom=False, size=None)
    assert {(contents[key].config.num_fp16_res, contents[key].config.conv_clamp) for key in ("G", "D", "G_ema")} == {
        (4, 256)
    }


def test_module_summary_counts_every_tensor_once(capsys):
    G = networks_stylegan2.Generator(8, 2, 8, 16, 3, channel_base=64, channel_max=8)
    assert misc.print_module_summary(G, [torch.zeros(1, 8), torch.zeros(1, 2)]).shape == (1, 3, 16, 16)
    _, *rows, total = (line.split() for line in capsys.readouterr().out.splitlines())
    assert total[1:3] == ["3562", "792"] and sum(int(row[1].replace("-", "0")) for row in rows) == 3562
    assert ["synthesis.b16.conv0", "365", "272", "[1,", "4,", "16,", "16]", "float32"] in rows


def test_small_helpers():
    @persistence.persistent_class
    class Layer(torch.nn.Linear):
        @misc.profiled_function
        def forward(self, x):
            with misc.suppress_tracer_warnings():
                misc.assert_shape(x, [None, 2])
            return super().forward(x)

    layer = Layer(2, 3, bias=False)
    assert (layer.init_args, layer.init_kwargs.bias, layer(torch.ones(5, 2)).shape) == ((2, 3), False, (5, 3))
    with pytest.raises(AssertionError, match=r"\[5, 3\]"):
        layer(torch.ones(5, 3))
    with pytest.raises(UserError, match="no tensor bias"):
        misc.copy_params_and_buffers(layer, Layer(2, 3), require_all=True)
    times = [dnnlib.util.format_time(seconds) for seconds in (0.4, 59.6, 3599, 3661, 90061)]
    assert times == ["0s", "1m 00s", "59m 59s", "1h 01m 01s", "1d 01h 01m"]
    urls = ("a", "http://a.b/c", "http://localhost/x", "file:///a", "ftp://a.b/c", 3)
    assert list(map(dnnlib.util.is_url, urls)) == [False, True, False, False, True, False]


def test_open_url_takes_its_keywords(scripted_server, tmp_path):
    scripted_server.respond = lambda request: (200, {}, b"contents")
    url, directory = f"{scripted_server.url}/file", tmp_path / "own"
    for _ in range(2):
        path = Path(dnnlib.util.open_url(url, cache_dir=str(directory), verbose=False, return_filename=True))
    assert (
        path.parent == directory and path.read_bytes() == dnnlib.util.open_url(url, cache=False).read() == b"contents"
    )
    assert len(scripted_server.requests) == 2


def test_shadowing_directory_is_named(tmp_path):
    (tmp_path / "dnnlib").mkdir()
    (tmp_path / "dnnlib/__init__.py").touch()
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(ROOT)!r}); import aliasfree"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env={})
    assert f"{tmp_path.resolve() / 'dnnlib'} shadows aliasfree's own dnnlib. Run the script from" in result.stderr
