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


def check_is_alone() -> None:
    """For a process with no group that is about to take itself for the only rank."""
    if os.environ.get("WORLD_SIZE"):
        return
    for variable, launcher in _TASK_COUNTS.items():
        if (tasks := os.environ.get(variable, "")).isdecimal() and int(tasks) > 1:
            raise ValueError(
                f"{launcher} started {tasks} tasks, and each would take itself for the only rank. Start one task on "
                "each machine, and have it run: torchrun --nnodes MACHINES --nproc-per-node GPUS --rdzv-backend c10d "
                "--rdzv-endpoint FIRST_MACHINE:29500 SCRIPT, with -m evenbatch in place of SCRIPT for a command. If "
                "your script calls init_process_group itself, do that first. If the tasks are separate jobs, set "
                "WORLD_SIZE=1."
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
