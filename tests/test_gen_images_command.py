import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aliasfree_cli import options

from support import DATA, get_error_line, load_reference, read_pixels, run_command, run_python

CONDITIONAL = DATA / "stylegan3-t-32-gray-cond-freezed.pkl"


@pytest.mark.parametrize("name", ["stylegan3-r-64", CONDITIONAL.stem])
@pytest.mark.parametrize(
    ("key", "flags"),
    [
        ("images", ["--noise-mode=const"]),
        ("images_trunc", ["--trunc=0.7", "--batch=2"]),
        ("images_moved", ["--translate=0.1,-0.05", "--rotate=30"]),
    ],
)
def test_pixels_match_the_reference(name, key, flags, tmp_path):
    run_command(
        "gen-images", f"--network={DATA / name}.pkl", "--seeds=0-1,85", "--class=1", f"--outdir={tmp_path}", *flags
    )
    files = sorted(tmp_path.iterdir())
    assert [file.name for file in files] == ["seed0000.png", "seed0001.png", "seed0085.png"]
    expected = (load_reference(name)[key] * 127.5 + 128).clamp(0, 255).int().permute(0, 2, 3, 1).squeeze().numpy()
    difference = np.abs(np.stack([read_pixels(file) for file in files]) - expected)
    assert difference.max() <= 1 and difference.mean() < 0.01


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs a class"),
        (["--class=3"], "from 0 to 2"),
        (["--class=-1"], "has no class -1"),
        (["--network=missing.pkl"], "does not exist"),
        ([f"--network={DATA / 'architectures.json'}"], "not a checkpoint"),
        (["--seeds=5-1"], "count upwards"),
        (["--seeds=1;2"], "Write seeds like"),
        (["--seeds=0-999999999"], "limit"),
        (["--translate=1"], "two numbers"),
        (["--trunc=nan"], "finite"),
        (["--class=0", f"--outdir={CONDITIONAL}/out"], "not a writable directory"),
    ],
)
def test_bad_input_is_refused_before_any_work(flags, message, tmp_path):
    values = {"--network": CONDITIONAL, "--seeds": 0, "--outdir": tmp_path / "out"} | dict(f.split("=") for f in flags)
    assert message in get_error_line("gen-images", *(f"{flag}={value}" for flag, value in values.items()))
    assert not list(tmp_path.iterdir())


@given(st.lists(st.tuples(st.integers(0, 2**32 - 10), st.integers(0, 5)), min_size=1))
def test_seed_ranges_expand_in_order(ranges):
    text = ", ".join(f"{first}-{first + extent}" if extent else str(first) for first, extent in ranges)
    assert options.parse_seeds(text) == [first + step for first, extent in ranges for step in range(extent + 1)]


def test_help_needs_no_pytorch():
    assert "torch" not in run_python("import sys, aliasfree_cli; print(*sys.modules)").stdout.split()


@pytest.mark.parametrize("name", [CONDITIONAL.stem, "stylegan2-64"])
def test_reduced_precisions_are_close_on_a_cpu(name, tmp_path):
    command = ["gen-images", f"--network={DATA / name}.pkl", "--seeds=0", "--class=1", "--device=cpu"]
    for precision in ("fp32", "bf16", "fp16"):
        result = run_command(*command, f"--precision={precision}", f"--outdir={tmp_path / precision}")
    exact, coarse, fine = (read_pixels(tmp_path / precision / "seed0000.png") for precision in ("fp32", "bf16", "fp16"))
    assert 0 < abs(fine - exact).mean() < abs(coarse - exact).mean() < 2 and "emulates float16" in result.output
