"""The built-in operators against TensorFlow's and PyTorch's outputs, and on streamed tensors."""

import re
import subprocess
import sys

import numpy as np
import pytest

import cuboid

# Runs a script's main() and skips Python's teardown, where a tritonclient that has streamed and was
# never closed can wait forever for a lock that one of its stopped threads holds.
RUN_AND_LEAVE = """
import os, runpy, sys
sys.argv.pop(0)
os._exit(runpy.run_path(sys.argv[0])["main"]())
"""


@pytest.mark.parametrize("isa", ["portable", "sse4", "avx2", "avx512", "neon"])
def test_recorded_cases(isa, bin_dir, shared_dir, start_server):
    refusal = subprocess.run(
        [bin_dir / "cuboid-server", "--isa", "none"], capture_output=True, text=True, timeout=60
    )
    supported = re.search(r"\[(portable[\w,]*)\]", refusal.stdout + refusal.stderr).group(1)
    if isa not in supported.split(","):
        pytest.skip(f"this CPU lacks {isa}")
    server = start_server("--isa", isa)
    for mode in ([], ["--stream"]):
        script = [shared_dir / "check_cases.py", server.address, *mode]
        command = [sys.executable, "-u", "-c", RUN_AND_LEAVE, *script]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_data_movement_streams_past_the_memory_limit(start_server):
    limit = 128 << 20
    server = start_server("--memory-limit", limit)
    client = cuboid.Client(server.address)
    x = np.arange(330 * 321 * 323, dtype=np.int32).reshape(1, 330, 321, 323)
    assert x.nbytes > limit

    assert np.array_equal(client.transpose(x), x.T)

    pads = [(1, 1), (0, 0), (1, 0)]
    blocks = client.space_to_batch(x, block_shape=(2, 3, 2), paddings=pads, pad_value=-7)
    padded = np.pad(x[0], pads, constant_values=-7)
    for phase, (i, j, k) in enumerate(np.ndindex(2, 3, 2)):
        assert np.array_equal(blocks[phase], padded[i::2, j::3, k::2])
    assert np.array_equal(client.batch_to_space(blocks, block_shape=(2, 3, 2), crops=pads), x)
    assert server.peak_memory() < limit
