"""Argument checks, limits and terminal output that all commands share."""

import json
import logging
import warnings

import click
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import aliasfree
import aliasfree_cli
from aliasfree.checkpoints import Provenance
from aliasfree_cli.command import Command
from dnnlib import UserError
from dnnlib.console import escape_control_characters

from support import DATA, TINY, get_error_line, invoke_command, run_command, write_images

STYLEGAN3 = f"--network={DATA}/stylegan3-t-64.pkl"
CONDITIONAL = f"--network={DATA}/stylegan2-ada-32-cond.pkl"
ESCAPE_CODES, ESCAPED = "a\x1b]0;b\x07\x9b\u202e", r"a\x1b]0;b\x07\x9b\u202e"


def list_options(command=aliasfree_cli.main, words=()):
    if isinstance(command, click.Group):
        return [item for name, child in command.commands.items() for item in list_options(child, (*words, name))]
    return [(words, parameter) for parameter in command.params if isinstance(parameter, click.Option)]


def create_generator():
    return aliasfree.Generator(aliasfree.GeneratorConfig(img_size=(16, 16), num_fp16_res=0, **TINY))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_option_refuses_repetition_and_empty_value():
    for words, option in list_options():
        flags = [name if option.is_flag else f"{name}=1" for name in (option.opts[0], option.opts[-1])]
        if not option.multiple:
            assert "is given 2 times" in get_error_line(*words, *flags, verbatim=True)
        if not option.is_flag:
            assert "is empty" in get_error_line(*words, f"{option.opts[0]}=")


@pytest.mark.parametrize(
    ("path", "message"), [("~nouser/x", "unknown user"), ("a\0b", "NUL"), ("é" * 128, "long"), ("a/" * 2100, "long")]
)
def test_every_path_option_refuses_invalid_path(path, message):
    names = {"network", "data", "images", "source", "dest", "outdir", "output", "save", "resume", "cfg", "latents"}
    for words, option in list_options():
        if option.name in names | {"vgg16", "inception", "dinov2"}:
            assert message in get_error_line(*words, f"{option.opts[0]}={path}")
    for words in (["info"], ["view"], ["avg-spectra", "slices"], ["project", "--target"], ["mix", "--rows"]):
        assert message in get_error_line(*words, f"{path}.npz")


def test_unknown_user_in_preset_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text('data = "~nouser/x"')
    assert "~" in get_error_line("train", "--cfg=a.toml", "--dry-run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gen-images", "--seeds=0", "--trunc=1e39"], "between -100 and 100"),
        (["gen-images", "--seeds=0", "--translate=1e39,0"], "between -100 and 100"),
        (["gen-images", "--seeds=0", "--rotate=1e300"], "between -360000 and 360000"),
        (["gen-images", f"--seeds={'9' * 5000}"], "below 4294967296"),
        (["gen-images", "--seeds=0", f"--grid={'9' * 5000}x1"], "from 1 to 100,000"),
        (["gen-images", "--seeds=0", f"--batch={'9' * 5000}"], "5,000 digits"),
        (["gen-images", "--latents=a.npz", "--class=0"], "seeds only"),
        (["gen-video", "--seeds=0", f"--w-frames={10**30}"], "<=100000000"),
        (["gen-video", "--seeds=0", "--class=0"], "unconditional"),
        (["gen-video", "--seeds=0", "--grid=68x68", "--num-keyframes=100000"], "limit"),
        (["mix", "--rows=0-9999999,0-9999999"], "10,000,000"),
        (["mix", "--class=0"], "unconditional"),
        (["sticking", "--class=0"], "unconditional"),
        (["nearest", "--features=pixels", "--vgg16=a.pth"], "--vgg16 does not apply"),
        (["export", "--output=a.onnx", "--trunc=1e39"], "between -100 and 100"),
    ],
)
def test_out_of_range_or_inapplicable_flag_is_refused(arguments, message, tmp_path):
    line = get_error_line(*arguments, STYLEGAN3)
    assert message in line and len(line) < 300 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", [f"--num={10**30}", "--interp=65", "--mean=1e300"])
def test_spectrum_limits(flag):
    assert flag.partition("=")[0] in get_error_line("avg-spectra", "calc", "--source=a", "--dest=a.npz", flag)


def test_flags_that_do_not_fit_the_inputs_are_refused(tmp_path):
    aliasfree.save_snapshot(aliasfree.Snapshot(create_generator()), tmp_path / "G.safetensors")
    assert "float32 alone" in get_error_line("gen-images", "--network=G.safetensors", "--seeds=0", "--precision=bf16")
    nearest = ["nearest", "--network=G.safetensors", f"--data={write_images(tmp_path / 'a', 3)}", "--features=pixels"]
    assert "real images, 3" in get_error_line(*nearest, "--neighbours=4")


def test_flags_without_effect_in_stylegan3_get_notice():
    stderr = run_command("gen-images", STYLEGAN3, "--seeds=0", "--noise-mode=none", "--class=1").stderr
    assert "--noise-mode is ignored" in stderr and "--class is ignored" in stderr
    assert not run_command("gen-images", CONDITIONAL, "--seeds=1", "--noise-mode=none", "--class=1").stderr


def test_non_finite_images_are_refused():
    G = create_generator()
    with pytest.raises(UserError, match="truncation"):
        list(aliasfree.generate_images(G, [0], truncation_psi=1e39))
    G.mapping.w_avg.fill_(np.nan)
    with pytest.raises(UserError, match="NaN"):
        list(aliasfree.generate_images(G, [0], truncation_psi=0.5))


def test_escape_control_characters():
    assert escape_control_characters(f"{ESCAPE_CODES}\r\x7f\udcff\n\té猫") == ESCAPED + "\\r\\x7f\\udcff\n\té猫"


def test_escape_codes_never_reach_terminal(caplog):
    @click.command(cls=Command)
    def main():
        click.echo(ESCAPE_CODES)
        print(ESCAPE_CODES)
        logging.getLogger("training").info(ESCAPE_CODES)
        warnings.warn(ESCAPE_CODES, stacklevel=1)
        raise OSError(2, "No such file", ESCAPE_CODES)

    assert CliRunner().invoke(main, color=True).output.count(ESCAPED) == 5
    assert [record.name for record in caplog.records] == ["training", "py.warnings"]
    for arguments in (["info", ESCAPE_CODES], ["cache", ESCAPE_CODES], ["mix", f"--rows={ESCAPE_CODES}"]):
        assert ESCAPED in invoke_command(*arguments).stderr


def test_info_prints_strict_json_and_escaped_names(tmp_path, monkeypatch):
    provenance = Provenance(class_names=(ESCAPE_CODES,), training_set_kwargs={"max_size": float("inf")})
    snapshot = aliasfree.Snapshot(create_generator(), augment_pipe={"p": torch.tensor(np.nan)}, provenance=provenance)
    monkeypatch.setattr(aliasfree.info, "_resolve_snapshot", lambda source: (snapshot, None))
    info = json.loads(run_command("info", "a", "--json").stdout, parse_constant=pytest.fail)
    assert (info["augment_p"], info["class_names"]) == (None, [ESCAPE_CODES])
    assert ESCAPED in run_command("info", "a").stdout
