"""The one command that starts a router, a prefiller, a decoder and kvmesh."""

import os
import re
import subprocess
import sys

from support import REPOSITORY
from vllm_engine import needs_vllm
from vllm_server import needs_router

pytestmark = [*needs_vllm, needs_router]


def test_the_examples_decoder_computes_one_token():
    command = [sys.executable, REPOSITORY / "examples/prefill_decode.py", "--enforce-eager"]
    command += ["--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=134217728"]
    command += ["--max-model-len=1024", "--max-num-batched-tokens=1024", "--dtype=float32"]
    variables = os.environ | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    output = subprocess.check_output(command, text=True, env=variables)
    print(output)
    assert re.search(r"prefiller computed (\d+) of the prompt's \1 tokens", output)
    assert "decoder computed 1 of" in output
