import os
import subprocess
import sys
import sysconfig

from support import ROOT, run_python

SOURCE_SUFFIXES = {".py", ".h", ".cpp", ".cu"}


def test_wheel_has_all_kernel_sources_and_ignores_same_named_user_modules(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", f"--target={site}", ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert not (site / "configs").exists() and not (site / "tests").exists()
    expected, actual = (
        {path.relative_to(root) for path in root.glob("torch_utils/ops/**/*") if path.suffix in SOURCE_SUFFIXES}
        for root in (ROOT, site)
    )
    assert actual == expected and {path.suffix for path in actual} == SOURCE_SUFFIXES
    (work / "configs").mkdir(parents=True)
    for name in ("training.py", "metrics.py", "configs/demo.toml"):
        (work / name).write_text("raise SystemExit('user module')")

    def run_installed(*arguments):  # -S leaves out the editable install of this checkout.
        path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
        subprocess.run([sys.executable, "-S", *arguments], cwd=work, env=os.environ | {"PYTHONPATH": path}, check=True)

    run_installed(site / "bin/aliasfree", "train", "--cfg=demo", "--kimg=0.016", "--metric-samples=2")
    run_installed(
        site / "bin/aliasfree", "gen-images", f"--network={next((work / 'training-runs').iterdir())}", "--seeds=7"
    )
    assert (work / "out/seed0007.png").exists()


def test_no_order_of_imports_is_circular():
    names = ["generation", "images", "data", "families", "model", "checkpoints.foreign.scripts", "networks.canvas"]
    code = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module(f"aliasfree.{name}")
    print(name)
    for loaded in [loaded for loaded in sys.modules if loaded.startswith("aliasfree")]:
        del sys.modules[loaded]
"""
    assert run_python(code, *names).stdout.split() == names
