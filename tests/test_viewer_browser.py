"""The viewer's page, in Chromium."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import av
import pytest
from playwright.sync_api import expect, sync_playwright

from support import build_environment, read_pixels
from viewer_support import FIRST, MARKUP, SECOND, run_copied_command, write_viewer_run

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


@contextmanager
def start_viewer(*sources, port=0):
    command = [sys.executable, "-um", "aliasfree_cli", "view", *sources, f"--port={port}"]
    with subprocess.Popen(command, env=build_environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http\S+", server.stdout.readline())[0]
        finally:
            server.terminate()


@pytest.fixture
def page():
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        page, errors = driver.chromium.launch(executable_path=shutil.which("chromium")).new_context().new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def read_image(page):
    """The first image's URL, once it is up to date."""
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")
    return page.locator("#images img").first.get_attribute("src")


def drag_image(page, button):
    page.hover("#images img")
    page.mouse.down(button=button), page.mouse.move(700, 200, steps=10), page.mouse.up(button=button)


def download_file(page, button, directory):
    with page.expect_download() as download:
        page.click(button)
    download.value.save_as(path := directory / download.value.suggested_filename)
    return path


def check_invalid_input(page):
    for text in ("", "-5"):
        image = read_image(page)
        page.fill("#mix-seed", text)
        page.click("#random")
        page.fill("#mix-seed", text)
        expect(page.locator("#error-message")).to_contain_text("From seed must be a whole number from 0")
        assert read_image(page) != image
    page.fill("#mix-seed", "6")
    expect(page.locator("#error-message")).to_be_hidden()


def check_refused_clipboard(page):
    page.evaluate("() => { navigator.clipboard.writeText = () => Promise.reject(new TypeError('refused')); }")
    page.click("#copy")
    expect(page.locator("#error-message")).to_contain_text("refused to copy")
    assert page.inner_text("#copy") == "Copy command"


def test_controls_work_and_are_restored(page, tmp_path):
    runs = [write_viewer_run(tmp_path / name) for name in (MARKUP, "other")]
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request))
    page.on("console", lambda message: messages.append(message.text))
    with start_viewer(*runs) as url:
        page.goto(url)
        expect(page.locator("#model-info")).to_contain_text("stylegan3-t")
        assert page.inner_text("#name") == MARKUP and not page.locator("header img, form img, figcaption img").count()
        drag_image(page, "right")
        assert read_image(page) and "--seeds=0 " in page.inner_text("#command")
        check_invalid_input(page)
        check_refused_clipboard(page)
        page.click("#add-keyframe")

        for section in ("canvas", "blend", "inside"):
            page.click(f"#{section} summary")
        for control, index in {"label": 1, "layer": 3, "direction": 2, "edit-layers": 1, "blend-source": 1}.items():
            page.select_option(f"#{control}", index=index)
        for control, value in {"angle": "15", "amount": "2", "width": "2", "blend-depth": "3", "channel": "2"}.items():
            page.fill(f"#{control}", value)
        page.check("#anchor"), page.click("#styles button >> nth=2"), drag_image(page, "left")
        slider_width = page.locator("#snapshot").bounding_box()["width"]
        shutil.copy(runs[0] / FIRST, tmp_path / SECOND).rename(runs[0] / SECOND)
        expect(page.locator("#command")).to_contain_text(SECOND)
        assert page.inner_text("#snapshot-value") == "8.5 kimg"
        assert page.locator("#snapshot").bounding_box()["width"] == slider_width
        page.fill("#snapshot", "0"), page.click("#add-keyframe"), page.fill("#seconds", "0.2")

        image, command = read_image(page), page.inner_text("#command")
        assert all(
            text in command for text in (" blend ", "--weights", "--edit=2:2.0:0,1,2", "--anchor", "--canvas=64x32")
        )
        assert (
            abs(run_copied_command(command, tmp_path) - read_pixels(download_file(page, "#save-image", tmp_path))).max()
            <= 1
        )
        assert download_file(page, "#save-latent", tmp_path).suffix == ".npz"
        with av.open(download_file(page, "#export", tmp_path)) as container:
            assert [(frame.width, frame.height) for frame in container.decode()] == [(64, 32)] * 12
        expect(page.locator("#psnr")).to_contain_text("dB")
        assert page.locator("#maps").bounding_box()["width"] > 240
        assert page.locator("#map-numbers span").all_inner_texts()[:2] == ["2", "3"]
        assert (page.locator("#curves svg").count(), page.locator("#curves polyline").count()) == (2, 4)
        assert page.evaluate(
            "[...document.querySelectorAll('svg text')].every((text) => text.getBBox().y >= 0 && text.getBBox().x >= 0)"
        )

        (tab := page.context.new_page()).goto(page.url)
        assert read_image(tab) == image and tab.inner_text("#command") == command and tab.input_value("#amount") == "2"
        expect(tab.locator("#keyframes img[src]")).to_have_count(2)
        tab.click("#keyframes .thumbnail")
        assert read_image(tab) != image and tab.input_value("#angle") == "0"
        tab.click("#images button >> nth=1")
        expect(tab.locator("#name")).to_have_text("other")

        assert all(request.url.startswith((url.partition("?")[0], "data:", "blob:")) for request in requests)
        assert not any(request.all_headers().get("referer") for request in requests)
        assert not messages and not page.context.cookies() and page.goto(url.partition("?")[0]).status == 403


def test_page_waits_for_a_snapshot_and_survives_a_restart(page, tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "training_options.json").write_text("{}")
    with start_viewer(run) as url:
        page.goto(url)
        expect(page.locator("#images")).to_contain_text("waiting for the first snapshot")
        write_viewer_run(run)
        expect(page.locator("#command")).to_contain_text("--seeds=0")
    page.fill("#seed", "5")
    expect(page.locator("#error-message")).to_contain_text("does not respond")
    with start_viewer(run, port=re.search(r":(\d+)/", url)[1]) as new_url:
        expect(page.locator("#command")).to_contain_text("--seeds=5")
        expect(page.locator("#error-message")).to_be_hidden()
        assert new_url != url and page.url.startswith(new_url)
