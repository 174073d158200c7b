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
