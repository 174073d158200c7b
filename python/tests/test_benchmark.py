import json
import subprocess
import sys
from xml.etree import ElementTree

from support import REPOSITORY


def test_the_comparison_writes_figures_and_a_chart(tmp_path):
    command = [sys.executable, REPOSITORY / "benches/compare.py", "--without-mooncake"]
    small = [
        "--paths",
        "shm",
        "--cases",
        "paged",
        "small",
        "--working-set-mib",
        "32",
        "--rounds",
        "1",
    ]
    subprocess.run([*command, *small, "--out", tmp_path / "host"], check=True)
    lines = json.loads((tmp_path / "host.json").read_text())["lines"]
    assert [line["operation"] for line in lines] == ["put", "get", "put", "get", "exists"]
    assert all(line["kvmesh"] > 0 for line in lines) and lines[0]["limit"] > 0
    assert "4 KiB x 128, exists" in ElementTree.parse(tmp_path / "host.svg").getroot().itertext()


def test_the_comparison_runs_beside_another_build(tmp_path):
    command = [sys.executable, REPOSITORY / "benches/compare.py", "--paths", "shm"]
    small = ["--cases", "64k", "--working-set-mib", "32", "--rounds", "2"]
    baseline = ["--baseline-python", sys.executable]
    subprocess.run([*command, *small, *baseline, "--out", tmp_path / "host"], check=True)
    put, get = json.loads((tmp_path / "host.json").read_text())["lines"]
    assert get["ratio"] == get["kvmesh"] / get["baseline"]
    assert {side: len(it) for side, it in put["rounds"].items()} == {"kvmesh": 2, "baseline": 2}
