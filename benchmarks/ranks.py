"""Start a benchmark's processes."""

import os
import socket
import subprocess
import sys


def on_two_ranks(*script):
    return on_ranks(2, *script)


def on_ranks(ranks, *script):
    """Run a script under torchrun, on processes of one thread. Return what it printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place, *script]
    return subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.PIPE).stdout
