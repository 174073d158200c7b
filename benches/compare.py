"""kvmesh beside Mooncake's wheel, through the same Python calls.

    pip install . numpy mooncake-transfer-engine-non-cuda
    python benches/compare.py --out results/host

For --gpu, install torch and a CUDA build of Mooncake. Each side has one in-memory master. kvmesh
runs on its defaults, with its store in another process, and Mooncake on its tuned settings. The
two take turns, round by round. Mooncake listens on every interface, so the benchmark moves itself
into a network namespace that has only loopback.

With --baseline-python, another build of kvmesh takes Mooncake's place. Install each build into a
virtual environment of its own, and run this with the newer one's Python.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from cases import CASES, GPU_CASES, HOST_CASES, MIB, PATHS
from processes import KVMESH, Processes, isolate
from report import Line, chart, tables

SMALLEST_WORKING_SET_MIB = 32

Round = Callable[[str], dict[str, float]]


class Side(Processes):
    """The processes of one package on one path."""

    def __init__(self, name: str, path: str, options: argparse.Namespace, log: IO[bytes]) -> None:
        super().__init__(log)
        self.name, self.path, self.options = name, path, options
        self.ours = name != "mooncake"
        others = {"mooncake": options.mooncake_python, "baseline": options.baseline_python}
        self.python = others.get(name, sys.executable)
        self.variables = (
            PATHS[path].kvmesh_variables if self.ours else PATHS[path].mooncake_variables
        )

    def _worker(self, on_gpu: bool) -> Callable[..., Any]:
        near, far = multiprocessing.Pipe()
        with far:
            command = [self.python, Path(__file__).with_name("worker.py"), far.fileno()]
            self.spawn(command, self.variables, [far.fileno()])
        package = "kvmesh.compat" if self.ours else "mooncake"
        near.send((package, self.options.working_set_mib * MIB, on_gpu))

        def ask(*command: object) -> Any:
            try:
                near.send(command)
                return near.recv()
            except (EOFError, OSError):
                raise SystemExit(f"{self.name} failed at {command}; see {self.log.name}") from None

        return ask

    def start(self) -> Round:
        """Start the processes, and return what runs one round of a case."""
        client = self._worker(self.options.gpu)
        if self.path == "direct":
            receiver = self._worker(on_gpu=True)
            client("listen")
            peer, address = receiver("listen")
            return lambda case: (client("push", case, peer, address), receiver("verify"))[0]
        start_master = self.kvmesh_master if self.ours else self.mooncake_master
        master, lent = start_master(self.python), 2 * self.options.working_set_mib * MIB
        if self.ours or not PATHS[self.path].mooncake_lends:
            self.lender = self._worker(on_gpu=False)
            self.lender("connect", master, lent)
            lent = 0
        client("connect", master, lent)
        client("allocate")
        return lambda case: client("round", case)


def machine_limits(path: str, options: argparse.Namespace) -> dict[str, Any]:
    """The bare operation that bounds `path`, as `kvmesh bench` measures it."""
    if path == "direct":
        return {}
    command = [*KVMESH, "bench", "--json"]
    command += ["--suite", "gpu" if options.gpu else "host"]
    command += ["--transport", path, "--working-set", f"{options.working_set_mib}MiB"]
    results = json.loads(
        subprocess.check_output([*command, "--rounds", str(min(options.rounds, 3))])
    )
    return next((row["limit"] for row in results["results"] if row["limit"]), {})


def measure(path: str, options: argparse.Namespace, log: IO[bytes]) -> list[Line]:
    """Run all cases on one path. The first round warms up, and is not counted."""
    samples: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as sides:
        names = ["kvmesh"] if options.without_mooncake else ["kvmesh", options.rival]
        rounds = {
            name: sides.enter_context(Side(name, path, options, log)).start() for name in names
        }
        for case in options.cases:
            print(f"{path}: {CASES[case].title}", file=sys.stderr)
            for serial in range(1 + options.rounds):
                # Neither side always runs in the other's wake.
                for name in reversed(names) if serial % 2 else names:
                    for operation, figure in rounds[name](case).items():
                        if serial > 0:
                            samples[case, operation][name].append(figure)
    limits, lines = machine_limits(path, options), []
    for (case, operation), by_side in samples.items():
        ours, *theirs = (statistics.median(by_side[name]) for name in names)
        unit = "%" if operation == "slowdown" else CASES[case].unit
        limit = limits.get(operation) if unit == "GB/s" else None
        figures = (ours, next(iter(theirs), None), limit)
        lines.append(Line(path, CASES[case].title, operation, unit, *figures, dict(by_side)))
    return lines


def parse_options() -> argparse.Namespace:
    """Read and check the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gpu", action="store_true", help="move GPU pages, not host memory")
    parser.add_argument("--paths", nargs="+", choices=PATHS)
    parser.add_argument("--cases", nargs="+", choices=CASES)
    parser.add_argument("--working-set-mib", type=int, default=512, help="moved in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mooncake-python", default=sys.executable, help="if it lives elsewhere")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--without-mooncake", action="store_true", help="measure kvmesh alone")
    instead.add_argument("--baseline-python", help="compare with the kvmesh that this Python has")
    parser.add_argument("--out", type=Path, help="write OUT.json and OUT.svg")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.rival = "baseline" if options.baseline_python else "mooncake"
    cases, paths = (GPU_CASES, [*PATHS]) if options.gpu else (HOST_CASES, ["shm", "tcp"])
    options.cases, options.paths = options.cases or [*cases], options.paths or paths
    if not {*options.cases, *options.paths} <= {*cases, *paths}:
        parser.error("the gpu cases and the direct path need --gpu, and the other cases exclude it")
    if options.working_set_mib <= 0 or options.working_set_mib % SMALLEST_WORKING_SET_MIB:
        parser.error(f"--working-set-mib must be a multiple of {SMALLEST_WORKING_SET_MIB}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def main() -> None:
    """Measure, print the tables and write the files."""
    options = parse_options()
    if options.rival == "mooncake" and not options.without_mooncake:
        isolate(options.isolated)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    for name in [name for name in os.environ if name.startswith(("KVMESH_", "MC_"))]:
        del os.environ[name]

    with tempfile.NamedTemporaryFile(prefix="kvmesh-compare-", suffix=".log", delete=False) as log:
        lines = [line for path in options.paths for line in measure(path, options, log)]
    os.unlink(log.name)
    cores = len(os.sched_getaffinity(0))
    method = f"{cores} cores, {options.working_set_mib} MiB a round, median of {options.rounds}"
    print(f"{method}\n\n{tables(lines, options.rival)}")
    if options.out is not None:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        rows = [line.as_json(options.rival) for line in lines]
        Path(f"{options.out}.json").write_text(
            json.dumps({"method": method, "lines": rows}, indent=1)
        )
        Path(f"{options.out}.svg").write_text(chart(lines, method, options.rival), encoding="utf-8")


if __name__ == "__main__":
    main()
