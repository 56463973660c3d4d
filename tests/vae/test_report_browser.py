"""The report that the command writes, in headless Chromium."""

import os
import shutil

import numpy as np
import pytest

from agnostic.cli import main
from cli.kit import FEATURES, KINDS, planted, write_h5ad

pytestmark = pytest.mark.browser

ATTACK = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    labels = [{"a": ATTACK, "b": "W" * 300, "c": "plain"}[kind] for kind in KINDS]
    features = [ATTACK, "W" * 300, *FEATURES[2:]]
    write_h5ad(folder / "cells.h5ad", planted(), {"label": labels}, features=features)
    options = "--topics", "3", "--epochs", "30", "--quiet", "--out", str(folder)
    assert main(["topics", "fit", str(folder / "cells.h5ad"), *options]) == 0
    return (folder / "report.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.fail("Needs chromium and chromedriver on PATH. To leave it out: -m 'not browser'")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["--no-sandbox"] * as_root:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def visit(browser, report):
    """Opens the report, and gives a function that evaluates `x` for each match of a selector."""

    def open_page(width=1200, scheme="light"):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        browser.get(report)
        return lambda selector, value: browser.execute_script(
            f"return [...document.querySelectorAll(arguments[0])].map(x => {value})", selector
        )

    return open_page


def test_the_page_is_whole_and_names_are_text(browser, visit):
    each = visit()
    assert browser.title == "Topics of cells.h5ad"
    assert each("h2", "x.innerText") == ["Topic proportions by label", "Topics", "Training"]
    assert each("h3", "x.innerText") == ["Topic 0", "Topic 1", "Topic 2"]
    assert ATTACK in each(".structure bdi", "x.innerText")
    assert ATTACK in each(".top bdi", "x.innerText")
    assert each("script, img", "x.tagName") == []
    assert each(".curve path", "x.getBBox().width > 300 && x.getBBox().height > 100") == [True] * 2
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_choosing_a_topic_shows_it_alone(browser, visit):
    each, fill = visit(), "getComputedStyle(x).fill"
    colours = each("label .swatch", "getComputedStyle(x).backgroundColor")
    assert set(each(".structure path", fill)) == set(colours)
    browser.find_element("css selector", "label[for=pick-1]").click()
    assert set(each(".structure path.t1", fill)) == {colours[1]}
    assert not set(each(".structure path:not(.t1)", fill)) & set(colours)


@pytest.mark.parametrize("width", [320, 768, 1400])
def test_nothing_sticks_out(visit, width):
    each = visit(width)
    assert each("html", "x.scrollWidth <= x.clientWidth") == [True]
    assert all(each(".card, figure", "x.scrollWidth <= x.clientWidth"))
    assert min(each(".structure svg", "x.getBoundingClientRect().width")) > 100


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_enough_contrast(visit, scheme):
    def luminances(selector, part):
        channels = f"getComputedStyle(x).{part}.match(/[0-9]+/g).map(Number)"
        rgb = np.array(each(selector, channels)) / 255
        linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    each = visit(scheme=scheme)
    grounds = luminances("body, .card", "backgroundColor")
    ratios = grounds[:, None] / luminances("h1, h4, dt, .note, bdi, .shares", "color")
    assert (ratios if scheme == "light" else 1 / ratios).min() > 4.5  # WCAG AA
