"""Start real processes."""

import contextlib
import io
import multiprocessing
import os
import pickle
import runpy
import socket
import subprocess
import sys
import traceback
from functools import cache, partial
from multiprocessing import forkserver
from unittest import mock

_GLOBALS = []


def python(*arguments, check=True, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False, **options)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def torchrun(ranks, *arguments, **options):
    place = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={_free_port()}"]
    return python("-m", "torch.distributed.run", *place, *arguments, **options)


def start(job, *arguments, rank=None, ranks=1, port=None):
    """Start `job`, a function of a module beside this one, forked from a process that has the libraries loaded."""
    context = _fork_server()
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(job, arguments, {} if rank is None else place, sender))
    process.start()
    sender.close()
    return process, receiver


@cache
def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preloaded"])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # Python 3.11 does not pass it on
        forkserver.ensure_running()
    return context


def finish(*started):
    """What each job returned or raised, or the negative number of the signal that killed it."""
    outcomes = []
    try:
        for process, receiver in started:
            assert receiver.poll(200), "a process hangs"
            with contextlib.suppress(EOFError):
                outcomes.append(pickle.loads(receiver.recv_bytes()))
                continue
            process.join()
            outcomes.append(process.exitcode)
    finally:
        for process, _ in started:
            process.join(5)
            process.kill()
    return outcomes


def apart(job, *arguments, **options):
    """Call `job` in a process of its own, which holds nothing that other tests have left."""
    (outcome,) = finish(start(partial(job, **options), *arguments))
    assert not isinstance(outcome, BaseException | int), outcome  # an int is the signal that killed it
    return outcome


def on_ranks(ranks, job, *arguments):
    """Run `job` on real processes, with the variables that torchrun sets."""
    port = _free_port()
    return finish(*(start(job, *arguments, rank=rank, ranks=ranks, port=port) for rank in range(ranks)))


def _run(job, arguments, place, sender):
    os.environ.update({name: str(value) for name, value in place.items()} | {"OMP_NUM_THREADS": "1"})
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.modules["torch"].set_num_threads(1)
    try:
        outcome = job(*arguments)
    except BaseException as error:
        traceback.print_exc()
        outcome = error
    sender.send_bytes(pickle.dumps(outcome))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def script(path, *arguments):
    """A job that runs a script as `python` would, and returns what it printed."""
    sys.argv, sys.path[:0] = [str(path), *map(str, arguments)], [str(path.parent)]
    multiprocessing.set_start_method("fork", force=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        # The globals live until the exit. Freeing a DDP model after `destroy_process_group` joins Gloo's threads while
        # holding the GIL, and one of them may still be waiting for it.
        _GLOBALS.append(runpy.run_path(str(path), run_name="__main__"))
    return printed.getvalue()


def training_script(path, *arguments):
    """A job that runs a script, and returns the number of optimiser steps that it took, and what it printed."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = []
    register_optimizer_step_post_hook(lambda *_: steps.append(None))
    printed = script(path, *arguments)
    return len(steps), printed
