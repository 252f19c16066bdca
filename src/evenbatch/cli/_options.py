"""Options that mean the same in every command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Layout(StrEnum):
    padded = "padded"
    packed = "packed"


class Oversize(StrEnum):
    error = "error"
    drop = "drop"
    alone = "alone"


class Precision(StrEnum):
    auto = "auto"
    fp32 = "fp32"
    bf16 = "bf16"


class LrSchedule(StrEnum):
    cosine = "cosine"
    constant = "constant"
    wsd = "wsd"


BudgetOption = Annotated[
    float | None,
    typer.Option(
        metavar="B",
        help="The most that one batch may occupy, in the sizes' unit. By default 32 × the mean size, or the largest "
        "size if that is more.",
    ),
]
LayoutOption = Annotated[
    Layout, typer.Option(case_sensitive=False, help="A padded batch occupies count × longest, a packed one the sum.")
]
RanksOption = Annotated[int, typer.Option(metavar="R", help="Data-parallel ranks.")]
AccumulateOption = Annotated[int, typer.Option(metavar="N", help="Batches that a rank runs in each step.")]
MaxSamplesOption = Annotated[int | None, typer.Option(metavar="N", help="The most samples in a batch.")]
OversizeOption = Annotated[
    Oversize, typer.Option(case_sensitive=False, help="What becomes of a sample over the budget.")
]
SeedOption = Annotated[int, typer.Option(metavar="N", help="Picks the shuffle.")]
HtmlOption = Annotated[Path | None, typer.Option(metavar="OUT", help="Also write the report as one page.")]
OverwriteOption = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace a file that this command did not write. An input is never replaced."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

ModelOption = Annotated[str, typer.Option(metavar="M", help="A hub name, a folder or a finished run.")]
DeviceOption = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
RunOption = Annotated[Path, typer.Option("--out", metavar="RUN", help="The run's folder. The same command resumes it.")]
EpochsOption = Annotated[int | None, typer.Option(metavar="N", help="Passes over the data. By default one.")]
StepsOption = Annotated[int | None, typer.Option(metavar="N", help="Stop after this many updates in all.")]
LrOption = Annotated[float, typer.Option(metavar="X", help="The peak learning rate.")]
LrScheduleOption = Annotated[
    LrSchedule,
    typer.Option(
        case_sensitive=False,
        help="After the warm-up, cosine falls to a tenth. wsd holds the peak, and falls to zero over the last fifth.",
    ),
]
WarmupOption = Annotated[
    float, typer.Option(metavar="X", help="The share of the run over which the rate rises or, if over 1, the steps.")
]
WeightDecayOption = Annotated[float, typer.Option(metavar="X", help="AdamW's, for weights with two axes or more.")]
ClipOption = Annotated[float, typer.Option(metavar="X", min=0, help="The largest norm of a gradient, or 0 for any.")]
MemoryOption = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="For --budget auto, what the tensors may take, such as 20GiB. By default all of the GPU."
    ),
]
StepBudgetOption = Annotated[
    float | None,
    typer.Option(metavar="B", help="The most that a whole step may occupy, over all ranks. It replaces --accumulate."),
]
MaxPassesOption = Annotated[
    str | None,
    typer.Option(metavar="N[,N]", help="With --weights, the most passes over a file: one number, or one for each."),
]
SaveEveryOption = Annotated[int, typer.Option(metavar="N", help="Steps between checkpoints.")]
ValidationOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Held-out data, to evaluate on.")]
EvaluateEveryOption = Annotated[
    int | None, typer.Option(metavar="N", help="Steps between evaluations. By default there is one, at the end.")
]
KeepBestOption = Annotated[
    bool, typer.Option("--keep-best", help="Keep the model with the best score on --validation, and not the last.")
]
TrackOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Also send the metrics to a tracker, such as tensorboard.")
]
ShardOption = Annotated[bool, typer.Option("--shard", help="Under torchrun, give each process a part of the model.")]
PrecisionOption = Annotated[Precision, typer.Option(case_sensitive=False, help="auto is bf16 on a GPU that has it.")]
CompileOption = Annotated[bool, typer.Option("--compile", help="Run the model through torch.compile.")]
