"""What the launcher says about this process, and the process group that a user's `group=` stands for."""

import os
from typing import Any

# Each launcher's count of the tasks that it started together. Slurm sets its own only under srun, and not in sbatch.
_TASK_COUNTS = {
    "SLURM_STEP_NUM_TASKS": "srun",
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "MV2_COMM_WORLD_SIZE": "mpirun",
    "PMI_SIZE": "mpirun",
}
_USE_TORCHRUN = (
    "Start one task on each machine, and have it run: torchrun --nnodes MACHINES --nproc-per-node GPUS --rdzv-backend "
    "c10d --rdzv-endpoint FIRST_MACHINE:29500 SCRIPT, with -m evenbatch in place of SCRIPT for a command."
)


def check_is_alone() -> None:
    """For a process with no group that is about to take itself for the only rank."""
    ranks = os.environ.get("WORLD_SIZE")
    if ranks == "1" or (ranks and os.environ.get("RANK")):
        return
    for variable, launcher in _TASK_COUNTS.items():
        if (tasks := os.environ.get(variable, "")).isdecimal() and int(tasks) > 1:
            raise ValueError(
                f"{launcher} started {tasks} tasks, and each would take itself for the only rank. {_USE_TORCHRUN} If "
                "your script calls init_process_group itself, do that first. If the tasks are separate jobs, set "
                "WORLD_SIZE=1."
            )


def check_can_join() -> None:
    """For a process that is about to join the others by the variables that `torchrun` sets."""
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ValueError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the processes cannot find each other without "
            f"{', '.join(missing)}. {_USE_TORCHRUN} For one process, set WORLD_SIZE=1."
        )


def process_group(group: Any) -> Any:
    """A `DeviceMesh` of one dimension stands for its group."""
    if not hasattr(group, "get_group"):
        return group
    if group.ndim != 1:
        raise ValueError(
            f'group is a DeviceMesh of {group.ndim} dimensions. Pass its data-parallel one, as in group=mesh["dp"].'
        )
    return group.get_group()
