"""The `kvmesh` command."""

import signal
import sys

from kvmesh import _native


def main(arguments: list[str] | None = None) -> int:
    """Run the command with `arguments`, or this process's, and return its exit status."""
    # Python's handler only sets a flag, which the command would never look at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command([sys.executable, "-P", "-m", "kvmesh"], arguments or sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
