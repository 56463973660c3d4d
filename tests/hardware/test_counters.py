"""The readers of energy and cache counters, on files and libraries that stand in for them."""

import contextlib
import mmap
import subprocess

import numpy as np
import pytest

import agnostic as ag
from agnostic.hardware import EdgeOptimizer, _meter


@pytest.fixture
def powercap(tmp_path, monkeypatch):
    """Two packages, a part of the first, and the platform that holds both."""
    zones = {"0": "package-0", "1": "package-1", "0:0": "core", "2": "psys"}
    for number, name in zones.items():
        (zone := tmp_path / f"intel-rapl:{number}").mkdir()
        (zone / "name").write_text(f"{name}\n")
        (zone / "max_energy_range_uj").write_text("9999999\n")

    def set_counters(*values):
        for number, value in zip(zones, values, strict=True):
            (tmp_path / f"intel-rapl:{number}" / "energy_uj").write_text(f"{value}\n")

    monkeypatch.setattr(_meter, "POWERCAP", tmp_path)
    return set_counters


def test_rapl_sums_the_packages_across_the_end_of_their_range(powercap):
    powercap(1_000_000, 9_000_000, 0, 0)
    since = _meter.cpu_energy()
    powercap(1_500_000, 1_000_000, 400_000, 8_000_000)
    assert since() == pytest.approx(2.5)
    powercap("", 1, 1, 1)
    assert since() is None


def test_counters_that_are_missing_give_none(powercap, tmp_path, monkeypatch):
    assert _meter.cpu_energy()() is None
    monkeypatch.setattr(_meter, "POWERCAP", tmp_path / "nothing")
    monkeypatch.setattr(_meter, "NVML", str(tmp_path / "nothing.so"))
    assert _meter.gpu_energy()() is None
    stats = EdgeOptimizer(ag.optim.SGD(), np.ones(3), compile=False).power_stats()
    assert stats.cpu_seconds > 0
    assert stats.cpu_joules is stats.gpu_joules is None


def test_power_stats_are_the_mean_of_the_steps(powercap):
    used = [0]

    def loss(x):
        powercap(used[0], 0, 0, 0)
        return ag.array_namespace(x).sum(x**4)

    opt = EdgeOptimizer(ag.optim.LBFGS(max_iter=1), np.ones(3))
    for microjoules in (7_000_000, 1_000_000, 3_000_000):
        used[0] += microjoules
        used[0] %= 10_000_000
        opt.step(fn=loss)
    assert opt.power_stats().cpu_joules == pytest.approx(2.0)


NVML = """
static unsigned long long used[2] = {1ull << 40, 0};
extern "C" {
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, void** card) { *card = used + i; return 0; }
int nvmlDeviceGetTotalEnergyConsumption(unsigned long long* card, unsigned long long* energy) {
    *energy = *card += 250;
    return STATUS;
}
}
"""


@pytest.mark.parametrize(("status", "joules"), [(0, 0.5), (3, None)])
def test_nvml_sums_the_cards_unless_they_have_no_counter(status, joules, tmp_path, monkeypatch):
    command = ["g++", f"-DSTATUS={status}", "-shared", "-fPIC", "-xc++", "-o", tmp_path / "x.so"]
    subprocess.run([*command, "-"], input=NVML, text=True, check=True)
    monkeypatch.setattr(_meter, "NVML", str(tmp_path / "x.so"))
    assert _meter.gpu_energy()() == joules


def test_an_event_is_counted_rightly_or_not_at_all():
    """The kernel counts page faults even where a virtual machine hides the processor's counters."""
    with mmap.mmap(-1, 50 * mmap.PAGESIZE) as memory, _meter.counting((1, 2)) as faults:
        memory[:: mmap.PAGESIZE] = bytes(50)
        count = faults()
    assert count is None or 50 <= count < 100
    with _meter.counting((1, 10**6)) as unknown:
        assert unknown() is None


@pytest.mark.parametrize(("counts", "rate"), [((200, 50), 0.75), ((None, None), None)])
def test_the_hit_rate_comes_from_the_counters(counts, rate, monkeypatch):
    found = dict(zip((_meter.REFERENCES, _meter.MISSES), counts, strict=True))
    monkeypatch.setattr(_meter, "counting", lambda x: contextlib.nullcontext(lambda: found[x]))
    opt = EdgeOptimizer(ag.optim.SGD(), np.ones(3), compile=False)
    assert opt.hardware_utilization().cache_hit_rate == rate
