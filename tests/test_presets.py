import pytest

from dnnlib import UserError
from training.config.presets import load_options


def load_preset(tmp_path, text, **flags):
    (tmp_path / "mine.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_options({"cfg": str(tmp_path / "mine.toml"), **flags})


def test_flags_override_a_preset_which_overrides_its_base(tmp_path):
    text = 'base = "stylegan3-r"\nbatch-gpu = 8\nglr = 1\ndata = "pics"\n[generator]\nnum_layers = 6'
    options = load_preset(tmp_path, text, glr=2)
    assert [options.flatten()[key] for key in ("cfg", "batch_gpu", "glr", "data")] == [
        "mine",
        8,
        2,
        str(tmp_path / "pics"),
    ]
    assert (options.model.generator, options.recipe.blur_sigma) == (
        {"num_layers": 6, "conv_kernel": 1, "use_radial_filters": True},
        10,
    )


def test_bom_and_crlf_are_accepted(tmp_path):
    assert load_preset(tmp_path, '\ufeffdesc = "é"\r\nbatch = 8\r\n') == load_preset(tmp_path, 'desc = "é"\nbatch = 8')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 1", "unknown key 'gama'. Did you mean 'gamma'"),
        ("num_layers = 4", "Did you mean 'generator.num_layers'"),
        ("[generator]\nbatch = 4", "Did you mean 'batch'"),
        ("batch = 1.5", "'batch' is 1.5"),
        ("batch: 4", "not valid TOML.*line 1"),
        ("map-depth = 1\nmap_depth = 2", "twice"),
        ('base = "mine.toml"', "its own base"),
        ("[generator]\nnum_layers = 2", "num_critical must be less"),
        ('data = "C:\\Users\\me"', "Invalid hex.*Windows path in single quotes"),
        ('batch = 4\r\ndata = "D:\\photos\\"', "Windows path in single quotes"),
        ('data = "D:\\new\\train"', "'data' is .*control character.*Windows path"),
        ('resume = ""', "'resume' is empty"),
        pytest.param("batch = " + "1" * 5000, "not valid TOML", id="long integer"),
        ("batch = 4".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_invalid_preset_error_names_path_and_key(text, message, tmp_path):
    with pytest.raises(UserError, match=f"mine.toml.*{message}"):
        load_preset(tmp_path, text)
