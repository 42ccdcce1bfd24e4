"""The benchmarks' harness, and the page that is made from its results. Nothing here depends on a time."""

import json
import sys
from pathlib import Path

# Last on the path, so that the checkout does not hide an installed package and its kernels.
sys.path.append(str(Path(__file__).parents[2]))
from benchmarks import peers, report, results, sm120, tables, timing

RESULTS = sorted(Path(report.__file__).parent.glob("*.json"))


def test_the_performance_page_shows_the_recorded_results():
    page = report.PAGE.read_text("utf-8")
    assert "<!-- shapes -->" in page
    assert report.filled(page, report.read(RESULTS)) == page


def test_a_peer_counts_in_its_faster_form():
    times = [("nvfp4", 1, 1), ("nvfp4", 2, 4), ("humming", 1, 9), ("humming", 1, 2), ("humming", 2, 32)]
    rows = [{"peer": peer, "n": n, "k": 1, "us": us} for peer, n, us in times]
    assert round(tables.speed(rows, "humming"), 9) == 4


def test_cases_are_checked_and_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 1)
    cases = peers.cases(peers.Workload(2, 64, 128), ["nvfp4", "plain"])
    results.record(tmp_path / "results.json", "part", timing.measure(cases))
    rows = json.loads((tmp_path / "results.json").read_bytes())["part"]["rows"]
    assert [(row["peer"], row["error"] < 0.01) for row in rows] == [("nvfp4", True), ("plain", True)]


def test_the_sm120_cases_run_with_the_specification_in_the_kernels_place(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 1)
    cases = [sm120.native_case(128, peer, "xla") for peer in ("nvfp4", "nvfp4, x packed")]
    rows = list(timing.measure([*cases, *peers.cases(peers.Workload(128, 128, 128), ["bf16"])]))
    assert all(0 < row["error"] < 0.01 for row in rows[:2])
    assert all(cell.strip() for cell in tables.sm120(rows).splitlines()[-1].strip("|").split("|"))
