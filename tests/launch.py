"""Start real processes."""

import socket
import subprocess
import sys


def python(*arguments, check=True, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False, **options)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def torchrun(ranks, *arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return python("-m", "torch.distributed.run", *place, *arguments, **options)
