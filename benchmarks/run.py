"""Print the tables of docs/benchmarks.md: `run.py [TABLE...]`."""

import os
import platform
import sys
from importlib.metadata import version

import answering
import asking
import balancing
import budgets
import cliffs
import corpora
import embedding
import fairness
import farm_reader
import fine_tuning
import grpo
import language
import mixing
import one_step
import overheads
import pillars
import preparing
import quality
import sharding
import speed
import spoken
import todays_models
import trainers

TABLES = {
    table.__name__: table
    for table in (
        *(quality.padded, quality.packed, quality.long_contexts, quality.rows, fairness.learning_trial),
        *(one_step.one_step, one_step.shared_prompts, cliffs.buckets),
        *(speed.planning, speed.scaling, cliffs.cliffs, cliffs.compiling),
        *(mixing.mixtures, mixing.mixture_scale, mixing.streams, embedding.embeddings),
        *(language.fine_tuning, language.windows, spoken.transcription, spoken.speech_training),
        *(spoken.decoding, spoken.long_recordings),
        *(fine_tuning.chat, preparing.chats, sharding.sharding, budgets.budgets, grpo.grpo),
        *(answering.reader_training, answering.reading, answering.features, answering.accuracy),
        *(asking.confidence, asking.documents, asking.folders, farm_reader.haystack),
        *(pillars.voxels, pillars.detection, pillars.learning),
        *(balancing.assignment, balancing.exchange, trainers.libraries, trainers.calibration),
        *(todays_models.hybrid_sft, todays_models.hybrid_dpo),
        *(
            todays_models.vision_language,
            todays_models.measuring,
            todays_models.long_tail_memory,
        ),
        *(overheads.output_layer, overheads.host_time),
    )
}


def main(names):
    if corpora.folder() is None:
        sys.exit("Set EVENBATCH_TEST_DATA to a folder that holds sizes/. docs/benchmarks.md lists its files.")
    if unknown := set(names) - set(TABLES):
        sys.exit(f"There is no table {', '.join(unknown)}. Choose from {', '.join(TABLES)}.")
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("numpy", "numba", "lhotse", "lightbinpack", "torch", "transformers")
    )
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {packages}")
    for name in names or TABLES:
        print(f"\n## {name}\n")
        for number, row in enumerate(TABLES[name]()):
            print("|", " | ".join(map(str, row)), "|" + ("" if number else "\n|" + " --- |" * len(row)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
