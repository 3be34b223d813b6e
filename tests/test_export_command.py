import pickle
import pickletools
import sys
from importlib.util import find_spec

import pytest
import torch

from aliasfree import Generator, GeneratorConfig, Snapshot, load_generator, load_snapshot, save_snapshot
from aliasfree.checkpoints import exporting
from aliasfree.checkpoints.pickle_interpreter import OpaqueObject
from aliasfree.checkpoints.unpickle import unpickle

from support import CHECKPOINTS, DATA, ROOT, STYLEGAN2, TINY, compute_error, get_error_line, make_one_hot, run_command


def read_pickle(path):
    with path.open("rb") as file:
        return unpickle(file)


@pytest.mark.parametrize("name", CHECKPOINTS + STYLEGAN2)
def test_exported_pickle_matches_nvidia_layout_and_loads(name, tmp_path):
    source, output = DATA / f"{name}.pkl", tmp_path / "exported.pkl"
    run_command("export", f"--network={source}", f"--output={output}")
    original, reopened = load_snapshot(source), load_snapshot(output)
    for key, network in original.get_networks().items():
        assert reopened.get_networks()[key].config == network.config
        torch.testing.assert_close(reopened.get_networks()[key].state_dict(), network.state_dict(), rtol=0, atol=0)

    for key in ("G_ema", "D"):
        expected, actual = (read_pickle(path)[key].get_modules() for path in (source, output))
        assert {path: module.class_name for path, module in actual.items()} == {
            p: m.class_name for p, m in expected.items()
        }
        for path, module in expected.items():
            for attribute, value in module.state.items():
                if isinstance(value, OpaqueObject):
                    value = torch.frombuffer(bytearray(value.get_bytes()), dtype=torch.int64).tolist()
                assert attribute[0] == "_" or actual[path].state[attribute] == pytest.approx(value), (path, attribute)

    texts = {text for _, text, _ in pickletools.genops(output.read_bytes()) if isinstance(text, str) and " " in text}
    assert texts <= {f"from training.networks_stylegan{number} import *" for number in (2, 3)}
    torch.testing.assert_close(pickle.loads(output.read_bytes())["G_ema"].state_dict(), original.G_ema.state_dict())


@pytest.mark.parametrize("suffix", ["safetensors", "pkl"])
def test_generator_only_omits_other_networks(suffix, tmp_path):
    source, output = DATA / "stylegan2-64.pkl", tmp_path / "new" / f"G.{suffix}"
    run_command("export", f"--network={source}", f"--output={output}", "--generator-only")
    snapshot = load_snapshot(output)
    torch.testing.assert_close(snapshot.G_ema.state_dict(), load_generator(source).state_dict(), rtol=0, atol=0)
    assert snapshot.D is None and b"data.zip" not in output.read_bytes()
    assert output.stat().st_size < 0.45 * source.stat().st_size


@pytest.mark.skipif(
    sys.version_info[:2] > exporting.ONNXRUNTIME_MAX_PYTHON and find_spec("onnxruntime") is None,
    reason="onnxruntime has no build for this Python version",
)
@pytest.mark.parametrize("kind", ["stylegan2-ada-32-cond", "radial"])
def test_onnxruntime_reproduces_the_images(kind, tmp_path):
    import onnxruntime

    source, flags = DATA / f"{kind}.pkl", ["--trunc=0.7"]
    if kind == "radial":
        G = Generator(GeneratorConfig(img_size=(16, 24), use_radial_filters=True, **TINY | {"num_layers": 3}))
        save_snapshot(Snapshot(G), source := tmp_path / "G.safetensors")
        flags.append("--input=ws")
    run_command("export", f"--network={source}", f"--output={tmp_path / 'G.onnx'}", *flags)
    G = load_generator(source)
    z, c = torch.randn(5, G.z_dim), make_one_hot([0, 1, 2, 1, 0], G.c_dim)
    inputs = {"ws": G.mapping(z).numpy()} if kind == "radial" else {"z": z.numpy(), "c": c.numpy()}
    (images,) = onnxruntime.InferenceSession(tmp_path / "G.onnx").run(["images"], inputs)
    assert compute_error(torch.from_numpy(images), G(z, c, truncation_psi=0.7, noise_mode="const")) < 1e-4
    assert str(ROOT).encode() not in (tmp_path / "G.onnx").read_bytes()


@pytest.mark.parametrize(
    ("max_python", "message"),
    [((3, 0), "no build for Python 3."), ((4, 0), "needs the onnx extra. To get it, run: pip install onnx")],
)
def test_missing_onnxruntime_error_names_remedy(max_python, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(exporting, "ONNXRUNTIME_MAX_PYTHON", max_python)
    assert message in get_error_line("export", f"--network={DATA}/stylegan2-64.pkl", f"--output={tmp_path}/new/G.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output={}/G.pt"], "ends in .safetensors or .pkl or .onnx"),
        (["--output={}/wide.safetensors"], "is an input"),
        (["--output={}/G.pkl"], "only squares"),
        (["--output={}/G.pkl", "--trunc=0.5"], "for an .onnx"),
    ],
)
def test_invalid_flags_are_rejected(flags, message, tmp_path):
    save_snapshot(
        Snapshot(Generator(GeneratorConfig(img_size=(16, 24), **TINY))), path := tmp_path / "wide.safetensors"
    )
    assert message in get_error_line("export", f"--network={path}", *(flag.format(tmp_path) for flag in flags))
    assert list(tmp_path.iterdir()) == [path]
