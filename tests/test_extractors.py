"""VGG16 and the small DINOv2 are downloaded from the Hugging Face Hub."""

import functools
import hashlib
import pickle
import sys
import types
import zipfile
from unittest import mock

import lpips as reference_lpips
import pytest
import torch
from torch_fidelity import FeatureExtractorInceptionV3

import metrics
from aliasfree import load_generator
from aliasfree.extractors import Extractors, Weights, files, lpips, networks
from dnnlib import UserError
from metrics import path_length
from metrics.sampling import GanSamples

from support import DATA, compute_error, load_reference

CPU = torch.device("cpu")
IMAGES = load_reference("stylegan3-t-64")["real"][:2].float()


@pytest.fixture(scope="module")
def extractors(inception):
    return Extractors(Weights(str(inception), dinov2="small"), CPU)


@pytest.fixture(scope="module")
def original_lpips(extractors):
    model = reference_lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False).requires_grad_(False)
    # The package's loader is torch.load, which rejects the non-zip format of its own file.
    assert not model.load_state_dict(files.read_tensors(lpips.get_weights_path()), strict=False).unexpected_keys
    for parameter, weight in zip(model.net.parameters(), extractors["lpips"].layers.parameters(), strict=True):
        parameter.copy_(weight)
    return model


@pytest.fixture
def publish_weights(server, monkeypatch):
    """Serves these bytes as the FID network's, with a digest that is theirs unless it is given."""

    def publish(data, sha256=None):
        (server.directory / "weights.pth").write_bytes(data)
        entry = files.PublishedWeights("real", f"{server.url}/weights.pth", sha256 or hashlib.sha256(data).hexdigest())
        monkeypatch.setitem(files.PUBLISHED, "inception", entry)

    return publish


def test_inception_matches_torch_fidelity(extractors, inception):
    original = FeatureExtractorInceptionV3("", ["2048", "logits_unbiased"], feature_extractor_weights_path=inception)
    pooled, logits = original(IMAGES.byte())
    actual = extractors["inception"](IMAGES)
    assert (
        compute_error(actual, pooled) < 1e-4
        and compute_error(extractors["inception"].compute_logits(actual), logits) < 1e-4
    )


def test_lpips_matches_reference_implementation(extractors, original_lpips):
    first, second = IMAGES, IMAGES.roll(3, 3) * 0.9
    actual = lpips.compute_distance(extractors["lpips"](first), extractors["lpips"](second))
    assert compute_error(actual, original_lpips(first / 127.5 - 1, second / 127.5 - 1).flatten()) < 1e-3


def test_lpips_averages_large_images_down_to_256(extractors):
    """StyleGAN3's path length takes the mean of each block of pixels, without rounding."""
    images, inputs = 255 * torch.rand(1, 3, 64, 1024), []
    with extractors["lpips"].layers[0].register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
        extractors["lpips"](images)
    expected = images.view(1, 3, 16, 4, 256, 4).mean((3, 5))
    assert compute_error(inputs[0], networks.normalize_imagenet(expected)) < 1e-5


def test_path_length_follows_its_definition(original_lpips):
    G = load_generator(DATA / "stylegan3-t-64.pkl")
    (batch,) = GanSamples(G).iterate_batches(3)
    step = path_length.STEP * (G.mapping(batch.other_z) - batch.ws)
    expected = original_lpips(G.synthesis(batch.ws), G.synthesis(batch.ws + step)).mean().item() / 1e-8
    assert metrics.evaluate("ppl2_wend", G, num=3)["results"]["ppl2_wend"] == pytest.approx(expected, rel=0.02)


def test_download_is_hash_checked_and_cached(publish_weights, server, tmp_path):
    publish_weights(b"tampered", sha256="0" * 64)
    with pytest.raises(UserError, match="wrong SHA-256"):
        files.find_weights("inception", None)
    assert not list((tmp_path / "downloads").iterdir())
    publish_weights(b"genuine")
    assert files.find_weights("inception", None) == files.find_weights("inception", None) and len(server.requests) == 2
    assert files.find_weights("inception", str(server.directory / "weights.pth")).standard


def test_weights_never_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (tmp_path.joinpath("ran").as_posix(), "w")

    (tmp_path / "bad.pth").write_bytes(pickle.dumps({"weight": Payload()}, protocol=2))
    with pytest.raises(UserError, match="other than the tensors"):
        Extractors(Weights(str(tmp_path / "bad.pth")), CPU)["inception"]
    assert not (tmp_path / "ran").exists()


def test_inception_loads_from_sequential_format(extractors, inception, tmp_path):
    tensors = {name: tensor for name, tensor in files.read_tensors(inception).items() if "num_batches" not in name}
    torch.save(tensors, tmp_path / "inception.pth", _use_new_zipfile_serialization=False)
    actual = Extractors(Weights(str(tmp_path / "inception.pth")), CPU)["inception"]
    torch.testing.assert_close(actual.state_dict(), extractors["inception"].state_dict(), rtol=0, atol=0)


def write_torchscript(path, tensors):
    """The container of `torch.jit.save`, which the latest PyTorch lacks: nested objects of `__torch__` classes."""
    module = types.ModuleType("__torch__")
    module.Layer = type("Layer", (), {"__module__": "__torch__"})
    root = module.Layer()
    for name, tensor in tensors.items():
        *parents, attribute = name.split(".")
        owner = functools.reduce(lambda owner, key: vars(owner).setdefault(key, module.Layer()), parents, root)
        setattr(owner, attribute, tensor)
    with mock.patch.dict(sys.modules, __torch__=module):
        torch.save(root, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"{path.stem}/constants.pkl", pickle.dumps(()))
        archive.writestr(f"{path.stem}/code/__torch__.py", "raise RuntimeError")
    return str(path)


def test_inception_loads_from_nvidia_torchscript(extractors, inception, tmp_path):
    original = files.read_tensors(inception)
    tensors = {"output.weight": original["fc.weight"], "output.bias": original["fc.bias"]}
    parts = {"weight": "conv.weight", "beta": "bn.bias", "mean": "bn.running_mean", "var": "bn.running_var"}
    for index, block in enumerate(name.removesuffix(".bn.bias") for name in original if name.endswith(".bn.bias")):
        layer = f"layers.conv_{index}" if index else "layers.conv"
        tensors |= {f"{layer}.{name}": original[f"{block}.{part}"] for name, part in parts.items()}
    path = write_torchscript(tmp_path / "inception.pt", tensors)
    actual = Extractors(Weights(path), CPU)["inception"]
    torch.testing.assert_close(actual.state_dict(), extractors["inception"].state_dict(), rtol=0, atol=0)
    with pytest.raises(UserError, match="TorchScript"):
        load_generator(path)
    for changes in ({"layers.conv.gamma": torch.ones(32)}, {"layers.conv_1.weight": tensors["layers.conv.weight"]}):
        with pytest.raises(UserError, match="other than the tensors of inception"):
            Extractors(Weights(write_torchscript(tmp_path / "other.pt", tensors | changes)), CPU)["inception"]


@pytest.mark.parametrize("kind", ["inception", "vgg16", "dinov2"])
@pytest.mark.parametrize("shape", [(), (1, 3, 384), (1, 5, 384)])
def test_mismatched_weights_error_names_path(kind, shape, tmp_path):
    torch.save({"pos_embed": torch.ones(shape)}, path := tmp_path / "other.pth")
    with pytest.raises(UserError, match=rf"other\.pth is damaged, or holds something other than the tensors of {kind}"):
        Extractors(Weights(**{kind: str(path)}), CPU)[kind]


@pytest.mark.parametrize("defect", ["missing", "truncated", "mismatched"])
def test_lpips_weights_error_names_lpips_file(defect, extractors, tmp_path, monkeypatch):
    path = tmp_path / "vgg.pth"
    if defect == "truncated":
        path.write_bytes(lpips.get_weights_path().read_bytes()[:-1])
    elif defect == "mismatched":
        torch.save({"lin0.model.1.weight": torch.ones(1)}, path)
    monkeypatch.setattr(lpips, "get_weights_path", lambda: path)
    with pytest.raises(UserError, match=r"^Cannot read the LPIPS weights \S*vgg\.pth .* lpips$"):
        extractors._load_network("lpips")


@pytest.mark.parametrize("target", ["timm.create_model", "torch.nn.Module.load_state_dict", "torch.Tensor.as_strided"])
def test_internal_error_is_not_reported_as_damaged_weights(target, tmp_path):
    torch.save({"weight": torch.ones(1)}, path := tmp_path / "weights.pth")
    with mock.patch(target, side_effect=RuntimeError("internal")), pytest.raises(RuntimeError, match="internal"):
        Extractors(Weights(vgg16=str(path)), CPU)["vgg16"]
