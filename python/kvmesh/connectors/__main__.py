"""Says why two engines do not share blocks, or what went into one engine's namespace."""

import argparse
import json
import sys

from kvmesh._client import Client
from kvmesh.connectors._identity import explain, facts_of
from kvmesh.errors import KvmeshError


def main() -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m kvmesh.connectors", description=__doc__)
    parser.add_argument("namespace", help="as an engine logs it, or `kvmesh namespace list`")
    parser.add_argument("other", nargs="?", help="a second namespace, to compare it with")
    parser.add_argument("--master", help="the masters' addresses [env: KVMESH_MASTER]")
    args = parser.parse_args()
    try:
        with Client(args.master) as client:
            if args.other is None:
                print(json.dumps(facts_of(client, args.namespace), indent=2))
                return 0
            differences = explain(client, args.namespace, args.other)
    except KvmeshError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for name, values in differences.items():
        print(f"{json.dumps(name)[1:-1]}: {' != '.join(map(json.dumps, values))}")
    if not differences:
        print("the facts are equal; the engines share blocks if their `namespace` settings are too")
    return 0


if __name__ == "__main__":
    sys.exit(main())
