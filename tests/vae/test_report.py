"""The report page, as text."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest

from agnostic.vae._report._figures import Features, curve, grouped
from agnostic.vae._report._markup import appearance, palette, percent
from agnostic.vae._report._page import Report, render


def report_of(proportions, name="gene", **more):
    features = [[Features(None, [(name, 0.5), ("b", 0.25)], [name])]] * proportions.shape[1]
    return Report(name, proportions, features, [-7.0, -6.5], [2.0, 3.0], **more)


def mixes(rows, topics):
    return np.random.default_rng(0).dirichlet(np.full(topics, 0.3), rows).astype("float32")


def elements(page):
    """The name and the attributes' names of each element."""
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, pairs: found.append((name, *dict(pairs)))
    parser.feed(page)
    return found


def drawn_shares(panel, topics):
    """The part of a panel that shows each topic's colour, from the areas of its paths."""
    width, height = map(int, re.search(r'viewBox="0 0 (\d+) (\d+)"', panel).groups())
    shares, below = np.zeros(topics), 0
    for topic, path in reversed(re.findall(r'<path class="t(\d+)" d="(.*?)"', panel)):
        moves, widths = np.array(re.findall(r"v(-?\d+)h(\d+)", path), int).T
        assert widths.sum() == width
        area = -np.cumsum(moves) @ widths / (width * height)
        shares[int(topic)], below = area - below, area
    return shares


@pytest.mark.parametrize(("rows", "topics"), [(3, 1), (7, 4), (20_000, 12)])
def test_each_topics_area_is_its_mean_proportion(rows, topics):
    proportions, labels = mixes(rows, topics), np.resize(["x", "y", "y"], rows)
    proportions[labels == "x"] = np.sort(proportions[labels == "x"])
    page = render(report_of(proportions, labels=labels.tolist()))
    panels = re.findall(r"<figure><svg.*?</figure>", page)
    for label, panel in zip("xy", panels, strict=True):
        own = proportions[labels == label]
        np.testing.assert_allclose(drawn_shares(panel, topics), own.mean(axis=0), atol=0.005)
        assert f"n = {len(own):,}" in panel


def test_averaging_does_not_blend_unlike_rows():
    page = render(report_of(np.eye(2)[np.arange(12_000) % 2]))
    assert 'd="M0 200v-200h6000v200h6000v0z"' in page


@pytest.mark.parametrize("labels", [1, 20, 200, 100_000])
def test_the_page_stays_small(labels):
    names = [f"donor {row % labels}" for row in range(100_000)]
    page = render(report_of(mixes(100_000, 50), labels=names))
    assert len(page.encode()) < 500_000
    assert page.count("<figure><svg") == min(labels, 200)
    assert ("99,801 other labels" in page) == (labels > 200)
    assert ("largest topics are grey" in page) == (labels >= 200)


def test_labels_are_in_natural_order():
    names = ["-3", "0.25", "0.5", "2", "10", "b", "Day 2", "day 10", "z" + "9" * 5000]
    assert [group.name for group in grouped(mixes(9, 2), names[::-1])] == names


@pytest.mark.parametrize("name", ["<img src=x>", '"><a onclick="x', "</title></style>", "\ud800\0"])
def test_a_name_adds_no_element_or_attribute(name):
    def page(name):
        texts = {"figures": {name: name}, "settings": {name: name}, "warnings": [name]}
        report = report_of(np.eye(2), name, labels=[name, name + "2"], label_name=name, **texts)
        report.features[0].append(Features(name, [(name, -1.0)], [name], are_shares=False))
        return render(report).encode().decode()

    assert elements(page(name)) == elements(page("plain"))


def test_warnings_and_flags():
    assert 'id="warnings"' not in render(report_of(np.eye(3)))
    messages = [f"Fault {n}." for n in range(9)]
    page = render(report_of(np.eye(4), warnings=messages, duplicates=[(0, 2)], unused=[3]))
    assert all(message in page for message in messages)
    cards = re.findall(r"<article.*?</article>", page)
    flags = [re.findall(r'class="flag">(.*?)<', card) for card in cards]
    assert flags == [["duplicates 2"], [], ["duplicates 0"], ["unused"]]


def test_a_curves_points_lie_at_its_ticks():
    svg = curve("t", "", [-3.0, np.nan, -1.0, -2.0])
    ys = dict(map(reversed, re.findall(r'y="([\d.]+)" dy[^>]*>(.*?)<', svg)))
    xs = dict(map(reversed, re.findall(r'x="([\d.]+)" y="\d+" text-anchor="middle">(\d)<', svg)))
    points = re.findall(r'cx="(.*?)" cy="(.*?)"', svg)
    assert points == [(xs["1"], ys["−3.0"]), (xs["3"], ys["−1.0"]), (xs["4"], ys["−2.0"])]


@pytest.mark.parametrize("values", [[], [np.nan], [0.0], [5.0, 5.0], [-1e30, 1e-9], [1e-9, 2e-9]])
def test_odd_curves(values):
    svg = curve("t", "", values)
    assert "nan" not in svg
    assert svg.count("<circle") == np.isfinite(values).sum()


def test_a_long_curve_keeps_its_spike():
    values = np.zeros(100_000)
    values[54_321] = 9
    path = re.search(r'<path d="M(.*?)"', curve("t", "", values))[1].split("L")
    assert len(path) < 700
    assert len({point.split()[1] for point in path}) == 2


def test_percent():
    shares = [0, 1e-7, 0.00123, 0.0123, 0.0999, 1]
    assert list(map(percent, shares)) == ["0%", "<0.01%", "0.12%", "1.2%", "10%", "100%"]


@pytest.mark.parametrize(("size", "least"), [(10, 0.06), (20, 0.04), (50, 0.015)])
def test_colours_differ_for_each_kind_of_vision(size, least):
    looks = appearance(palette(size))
    first, second = np.triu_indices(size, 1)
    assert np.linalg.norm(looks[:, first] - looks[:, second], axis=-1).min() > least


def test_the_simulation_confuses_red_and_green():
    looks = appearance(["#d62728", "#2ca02c", "#ffffff"])
    full, _, deuteranopia = np.linalg.norm(looks[:, 0] - looks[:, 1], axis=-1)
    assert deuteranopia < 0.06 < 0.25 < full
    np.testing.assert_allclose(looks[:, 2], [[1, 0, 0]] * 3, atol=1e-3)


def test_more_topics_than_colours():
    assert len(palette(4096)) == 4096
