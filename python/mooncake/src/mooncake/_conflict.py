"""Mooncake's own wheels install into this same directory."""

import functools
import logging
from pathlib import Path


@functools.cache
def warn_of_mooncake() -> None:
    """Say which of the two is used, if both are installed."""
    here = Path(__file__).parent
    if any(here.glob("engine*.so")) or any(here.glob("store*.so")):
        logging.getLogger("kvmesh.compat").warning(
            "kvmesh: both kvmesh-mooncake and Mooncake's own wheel are installed in %s. Imports "
            "get kvmesh, but the commands belong to whichever came last. Uninstall both, and "
            "install one",
            here,
        )
