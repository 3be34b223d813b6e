"""Videos that follow classes, a panorama, a keyframe file or a sound."""

import wave
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from aliasfree import load, save_latents, save_video
from aliasfree.animation import music

from support import DATA, get_error_line, read_pixels, run_command

GRAY = DATA / "stylegan3-t-32-gray-cond-freezed.pkl"
MODEL = load(GRAY, "cpu")
RATE = 44_100
KEYFRAMES = """
[[keyframe]]
seed = 3
class = 1
trunc = 0.5

[[keyframe]]
time = 0.4
translate = [0.25, 0]

[[keyframe]]
time = 0.6
latents = "w.npz"
edits = [{ direction = 1, amount = 2, styles = [2, 3] }]
rotate = 350
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def render_frames(*flags):
    run_command("gen-video", f"--network={GRAY}", "--codec=png", "--overwrite", *flags)
    return np.stack([read_pixels(path) for path in sorted(Path("out/frames").iterdir())])


def assert_shows(frame, source, tolerance=1, **options):
    assert abs(frame - MODEL.images(source, **options)[0]).max() <= tolerance


def write_sound(name, samples):
    with wave.open("sound.wav", "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    if name.endswith(".mp3"):
        with av.open("sound.wav") as source, av.open(name, "w") as target:
            stream = target.add_stream("libmp3lame", RATE, layout="mono")
            for frame in [*source.decode(), None]:
                target.mux(stream.encode(frame))
    return name


def create_tone(frequency, start, stop, seconds=2):
    times = np.arange(seconds * RATE) / RATE
    return 0.5 * np.sin(2 * np.pi * frequency * times) * ((times >= start) & (times < stop))


def test_classes_morph_in_the_given_time():
    frames = render_frames("--seeds=4", "--class=2", "--class=0", "--class=1", "--seconds=0.5", "--fps=12")
    assert len(frames) == 6
    for frame, label in zip(frames[::2], (2, 0, 1), strict=True):
        assert_shows(frame, 4, label=label)


def test_anchor_keeps_the_first_pose():
    frames = render_frames("--seeds=4,5", "--class=0", "--w-frames=1", "--anchor", "--edit=0:1:3")
    assert_shows(frames[1], 5, label=0, mix_seed=4, mix_styles=[0], edits=[(0, 1, [3])])


def test_panorama_scrolls_and_loops():
    frames = render_frames("--seeds=1-3", "--class=0", "--panorama", "--canvas=96x32", "--w-frames=4")
    assert_shows(frames[4], [1, 2, 3], 2, label=0, panorama=True)
    assert abs(frames[:, :, 8:] - np.roll(frames, -1, axis=0)[:, :, :-8]).max() <= 4


@pytest.mark.parametrize("loop", [False, True])
def test_keyframe_file_is_followed(loop):
    Path("show").mkdir()
    save_latents(MODEL.latents(8, label=2), "show/w.npz")
    text = "loop = true\nseconds = 1" * loop + KEYFRAMES
    Path("show/keys.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    frames = render_frames("--keyframes=show/keys.toml", "--fps=10", *["--seconds=1.2"] * loop)
    assert len(frames) == (12 if loop else 7)
    for index, shift in ((0, 0), (2, 0.125), (4, 0.25), *[(10, 0)] * loop):
        assert_shows(frames[index], 3, label=1, trunc=0.5, translate=(shift, 0))
    assert_shows(frames[6], "show/w.npz", trunc=0.5, translate=(0.25, 0), rotate=350, edits=[(1, 2, [2, 3])])
    if loop:  # It completes the turn.
        middle = MODEL.latents("show/w.npz", trunc=0.5, edits=[(1, 2, [2, 3])]).lerp(
            MODEL.latents(3, label=1, trunc=0.5), 0.5
        )
        assert_shows(frames[8], middle, 40, translate=(0.125, 0), rotate=355)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 3", "not valid TOML"),
        ("[[keyframes]]\nseed = 3", "'keyframe' is missing"),
        ("[[keyframe]]\ntime = 1", "keyframe 1: it must be a table with one of 'seed'"),
        ("[[keyframe]]\nseed = 1", "Give 'class' from 0 to 2"),
        ("[[keyframe]]\nseed = 1\nrotation = 3", "Did you mean 'rotate'"),
        ('[[keyframe]]\nlatents = "C:\\new\\face.npz"', "single quotes"),
        (KEYFRAMES.replace("0.6", "0.4"), "keyframe 3: 'time' must be after"),
        (KEYFRAMES, "keyframe 3: Cannot use w.npz"),
        ("seconds = 0.5" + KEYFRAMES, "after the last keyframe"),
    ],
)
def test_invalid_keyframe_file_error_names_the_cause(text, message):
    Path("keys.toml").write_text(text)
    assert message in get_error_line("gen-video", f"--network={GRAY}", "--keyframes=keys.toml")
    assert not Path("out").exists()


def test_each_band_follows_its_own_tone():
    samples = create_tone(80, 0, 0.5, 4) + create_tone(800, 1.3, 1.8, 4) + create_tone(6000, 2.6, 3.1, 4)
    levels = music.analyze_audio(Path(write_sound("sound.wav", samples)))
    assert levels.seconds == pytest.approx(4, abs=1e-3)
    np.testing.assert_allclose(levels.bands[[40, 170, 300]], np.eye(3), atol=0.1)
    assert (
        levels.onsets[127:133].max() > 0.5 > 5 * levels.onsets[175]
        and levels.loudness[175] > 0.9 > 9 * levels.loudness[250]
    )


def test_sound_moves_the_image_when_it_starts():
    write_sound("song.mp3", create_tone(100, 1, 1.2))
    for flags in (["--seeds=1"], ["--seeds=1,2", "--audio-strength=0"]):  # The bands alone, then the pace alone.
        frames = render_frames(*flags, "--class=0", "--audio=song.mp3", "--fps=20")
        changes = abs(np.diff(frames, axis=0)).mean((1, 2))
        assert len(frames) == 40 and changes.argmax() in (19, 20) and changes[:18].max() < changes.max() / 5


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", None), ("a.webm", None), ("a.mkv", None), ("a.mov", "prores")])
def test_sound_is_in_sync(name, codec):
    song = write_sound("song.mp3", create_tone(1000, 1, 1.2))
    assert save_video(MODEL, 1, name, label=0, audio=song, seconds=1.5, fps=10, codec=codec, audio_strength=0) == 15
    with av.open(name) as container:
        frames = list(container.decode(video=0, audio=0))
    origin = min(frame.time for frame in frames if isinstance(frame, av.VideoFrame))
    sounds = [frame for frame in frames if isinstance(frame, av.AudioFrame)]
    resampler = av.AudioResampler("fltp", "mono")
    samples = np.concatenate([part.to_ndarray()[0] for frame in sounds for part in resampler.resample(frame)])
    times = sounds[0].time - origin + np.arange(len(samples)) / 48_000
    assert times[(abs(samples) > 0.2).argmax()] == pytest.approx(1, abs=0.005) and times[-1] == pytest.approx(
        1.5, abs=0.03
    )


def test_silence_gives_an_even_pace():
    levels = music.analyze_audio(Path(write_sound("sound.wav", np.zeros(RATE))))
    torch.testing.assert_close(music.create_pace(levels, 10, 10)(np.arange(10)), np.arange(10) / 10)
    assert levels.bands.max() < 1e-6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--audio=absent.mp3"], "does not exist"),
        ([f"--audio={GRAY}"], "Cannot decode"),
        (["--audio=list.m3u8"], "Cannot decode"),
        (["--audio=sound.wav", "--seconds=3"], "longer than the 1.00 seconds"),
        (["--audio=sound.wav", "--bands=0,1,99"], "Give --bands one from"),
        (["--bands=0,1,2"], "--bands needs --audio"),
        (["--seconds=1", "--w-frames=3"], "both set the length"),
        (["--keyframes=list.m3u8"], "--seeds does not apply"),
        (["--panorama", "--grid=2x1"], "cannot divide"),
        (["--canvas=33x32"], "even width"),
        (["--codec=prores", "--output=a.mp4"], "ends in .mov"),
        (["--codec=png", "--output=.", "--overwrite"], "not frames"),
        (["--output=a.gif", "--quality=5"], "no --quality"),
    ],
)
def test_invalid_video_flag_error_names_the_cause(flags, message):
    write_sound("sound.wav", np.zeros(RATE))
    Path("list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nsound.wav\n#EXT-X-ENDLIST\n")
    assert message in get_error_line("gen-video", f"--network={GRAY}", "--seeds=0,1", "--class=0", *flags)
    assert len(list(Path().iterdir())) == 2


def test_shorter_png_sequence_leaves_no_old_frames():
    assert [len(render_frames("--seeds=0", "--class=0", f"--w-frames={count}")) for count in (3, 2)] == [3, 2]
    assert "--overwrite" in get_error_line("gen-video", f"--network={GRAY}", "--codec=png", "--seeds=1", "--class=0")
