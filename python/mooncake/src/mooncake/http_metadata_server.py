"""`python -m mooncake.http_metadata_server`."""

import sys

from kvmesh.compat._commands import metadata_server as main

if __name__ == "__main__":
    sys.exit(main())
