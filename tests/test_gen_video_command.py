import tracemalloc
from itertools import islice

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.interpolate import CubicSpline

from aliasfree import Generator, GeneratorConfig, Snapshot, load, save_snapshot, video
from aliasfree.animation.rendering import Animation
from aliasfree.animation.walk import KeyframeLoop, Walk, arrange_keyframes

from support import DATA, TINY, get_error_line, read_pixels, run_command

GRAY = DATA / "stylegan3-t-32-gray-cond-freezed.pkl"
MODEL = load(GRAY, "cpu")


def decode_video(path):
    with av.open(f"file:{path}") as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()]).astype(int)


def create_animation(seeds, cells=1, *, steps, pose=None, **motion):
    loop = KeyframeLoop([MODEL.create_sequence(seeds, 1, 1)], arrange_keyframes(len(seeds), cells, None, None))
    walk = Walk(loop, lambda frames: frames / steps, len(loop) * steps, **motion)
    return Animation(MODEL.G, walk, len(loop) * steps, (1, cells), pose=pose)


def test_a_video_loops_through_the_images_of_its_seeds(tmp_path):
    flags, output = [f"--network={GRAY}", "--seeds=3-8", "--class=1", "--trunc=0.8"], tmp_path / "new" / "a: b.mp4"
    run_command("gen-video", *flags, "--grid=2x1", "--w-frames=10", f"--output={output}")
    run_command("gen-images", *flags, f"--outdir={tmp_path}")
    frames = decode_video(output)
    assert frames.shape == (30, 32, 64, 3) and list(output.parent.iterdir()) == [output]
    for key in range(3):
        expected = np.hstack([read_pixels(tmp_path / f"seed{seed + key:04d}.png") for seed in (3, 6)])
        assert (
            abs(frames[10 * key] - expected[..., None]).mean() < 3 < abs(frames[10 * key + 5, ..., 0] - expected).mean()
        )
    changes = abs(frames - np.roll(frames, 1, axis=0)).mean((1, 2, 3))
    assert changes[0] < 1.5 * max(changes[1], changes[-1])
    with av.open(f"file:{output}") as container:
        (stream,) = container.streams
        assert (stream.codec_context.name, stream.codec_context.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 60)
    assert output.read_bytes().index(b"moov") < output.read_bytes().index(b"mdat")


@pytest.mark.parametrize(
    ("suffix", "codec", "keeps_alpha"),
    [*((suffix, None, suffix == ".webm") for suffix in video.VIDEO_CONTAINERS), (".mov", "prores", True)],
)
def test_container_preserves_colors(suffix, codec, keeps_alpha, tmp_path):
    colors = np.array([[255, 0, 0, 255], [0, 200, 50, 255], [20, 20, 230, 255], [0, 0, 0, 0]], np.uint8)
    video_format = video.create_video_format(tmp_path / f"a{suffix}", 25, codec)
    video.write_video((np.tile(color, (8, 12, 1)) for color in colors), video_format, (8, 12, 4))
    with av.open(video_format.path) as container:  # FFmpeg's own VP9 decoder ignores alpha.
        decoder = av.CodecContext.create("libvpx-vp9", "r") if suffix == ".webm" else container.streams[0].codec_context
        frames = [frame for packet in container.demux() for frame in decoder.decode(packet)]
    actual = np.stack([frame.to_ndarray(format="rgba")[4, 6] for frame in frames]).astype(int)
    assert abs(actual - [*colors[:3], colors[3] if keeps_alpha else [255] * 4]).max() <= 5


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", None), ("a.webm", None), ("a.mov", "prores")])
def test_higher_quality_is_larger_and_closer(name, codec, tmp_path):
    frames, errors, sizes = np.stack(MODEL.images(range(4), label=0, canvas=(64, 48)))[..., None], [], []
    for quality in (20, 90):
        video.write_video(frames, video.create_video_format(tmp_path / name, 25, codec, quality), frames.shape[1:])
        errors.append(abs(decode_video(tmp_path / name) - frames).mean())
        sizes.append((tmp_path / name).stat().st_size)
    assert errors[1] < min(0.7 * errors[0], 2) and sizes[1] > sizes[0]


def test_a_gif_of_a_wide_model_from_latent_files(tmp_path):
    save_snapshot(Snapshot(Generator(GeneratorConfig(img_size=(16, 24), **TINY))), tmp_path / "G.safetensors")
    network = f"--network={tmp_path / 'G.safetensors'}"
    run_command("gen-images", network, "--seeds=1,2", "--save-latents", f"--outdir={tmp_path}")
    files = [f"--latents={tmp_path}/seed000{seed}.npz" for seed in (1, 2)]
    run_command("gen-video", network, *files, "--w-frames=3", "--fps=20", f"--output={tmp_path}/a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.n_frames, gif.size, gif.info["loop"], gif.info["duration"]) == (6, (24, 16), 0, 50)
        gif.seek(3)
        assert abs(np.asarray(gif.convert("RGB")) - read_pixels(tmp_path / "seed0002.png")).mean() < 4


@given(st.integers(1, 30), st.integers(1, 3), st.integers(1, 5), st.integers(1, 9))
def test_the_path_is_a_periodic_cubic_spline(keys, cells, steps, batch):
    path = create_animation(range(keys * cells), cells, steps=steps)
    actual = torch.cat([ws for ws, _ in path.iterate_batches(batch)]).unflatten(0, (keys * steps, cells))
    knots = MODEL.latents(range(keys * cells), label=1).unflatten(0, (cells, keys)).transpose(0, 1)
    spline = CubicSpline(range(keys + 1), torch.cat([knots, knots[:1]]).numpy(), bc_type="periodic")
    np.testing.assert_allclose(actual, spline(np.arange(keys * steps) / steps), atol=1e-4)


def test_keyframes_repeat_and_shuffle_as_in_stylegan3():
    expected = np.array([0, 1, 2, 0, 1, 2, 0, 1])
    np.random.RandomState(7).shuffle(expected)
    assert arrange_keyframes(3, 2, 4, 7).tolist() == expected.reshape(2, 4).tolist()


@pytest.mark.parametrize(
    ("motion", "expected"),
    [
        ({"rotate": 360}, [{"rotate": angle} for angle in (0, 90, 180, 270)]),
        (
            {"rotate": 20, "translate": (0.01, 0.1)},
            [{"rotate": 20 * f, "translate": (0.01 * f, 0.1 * f)} for f in (0, 0.5, 1, 0.5)],
        ),
    ],
)
def test_frames_follow_the_transform(motion, expected):
    for frame, options in zip(create_animation([5], steps=4, **motion).render_frames(batch=3), expected, strict=True):
        assert abs(frame[..., 0].astype(int) - MODEL.images(5, label=1, **options)[0]).max() <= 1


@pytest.mark.parametrize("stabilize", [False, True])
def test_stabilize_fixes_the_fourier_features(stabilize):
    pose = MODEL.G.mapping.w_avg if stabilize else None
    ((ws, _),) = create_animation([0, 1], steps=3, pose=pose).iterate_batches(6)
    features = dict(islice(MODEL.G.synthesis.features(ws), 2))
    assert [bool(x.std(0).max() < 1e-4) for x in features.values()] == [stabilize, False]


def test_a_long_video_starts_in_little_memory():
    tracemalloc.start()
    frames = create_animation(range(1000), steps=100_000).render_frames()
    next(frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


def test_a_failure_keeps_the_old_video(tmp_path, monkeypatch):
    def raise_memory_error(*_):
        yield np.zeros((32, 32, 1), np.uint8)
        raise MemoryError

    (output := tmp_path / "a.mp4").write_text("old")
    monkeypatch.setattr(Animation, "render_frames", raise_memory_error)
    command = ["gen-video", f"--network={GRAY}", "--seeds=0", "--class=0", f"--output={output}", "--overwrite"]
    assert "memory" in get_error_line(*command)
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "old"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=2x2"], "do not divide"),
        (["--grid=0x2"], "not a grid"),
        (["--grid=600x1", "--num-keyframes=1"], "smaller --grid"),
        (["--output={}/a.avi"], "ends in .mp4"),
        (["--output={}/a.gif", "--fps=60"], "GIF cannot"),
        (["--fps=nan"], "finite"),
        (["--w-frames=99999999"], "limit"),
        (["--num-keyframes=99999999999"], "<=10000000"),
    ],
)
def test_invalid_flag_error_names_the_cause(flags, message, tmp_path):
    command = ["gen-video", f"--network={GRAY}", "--seeds=0-2", "--class=0"]
    command += [] if flags[0].startswith("--output") else [f"--output={tmp_path}/a.mp4"]
    assert message in get_error_line(*command, *(flag.format(tmp_path) for flag in flags))
    assert not list(tmp_path.iterdir())
