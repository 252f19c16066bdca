"""Two `torchrun` nodes on one machine. Each has a working folder of its own, as if on its own disk."""

import json
import os
import sys
from pathlib import Path


def node(number, port, root):
    """Run this file under one node's `torchrun`, and return what its process reported."""
    from torch.distributed.run import main

    (folder := root / f"node-{number}").mkdir()
    os.chdir(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    place = ["--nnodes=2", f"--node-rank={number}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    main([*place, "--nproc-per-node=1", "-m", __name__, str(root / "shared")])
    return json.loads(Path("report.json").read_text())


def _report(shared):
    import torch

    from evenbatch.training import Settings, _run, fit

    from support.training_jobs import Toy, weights

    def train(out, steps):
        task = Toy()
        try:
            fit(task, Settings(budget=64, steps=steps, out=out), optimizer=torch.optim.Adam(task.model.parameters()))
        except ValueError as error:
            return {"refusal": str(error), "batches": len(task.served)}
        return {"weights": weights(task).tolist(), "batches": len(task.served)}

    train(shared, 2)
    report = {"resumed": train(shared, 5), "no folder": train(None, 5)}
    _run._SECONDS_TO_APPEAR = 0.2
    Path("report.json").write_text(json.dumps(report | {"unshared": train("run", 5)}))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _report(sys.argv[1])
