"""Print the peak resident memory of planning 100M sizes, in bytes a sample beyond the input. Linux only."""

import re
import sys
from pathlib import Path

import corpora
import numpy as np

import evenbatch as eb


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    sizes = np.tile(corpora.load("wikipedia_bert512")[:10_000_000], 10)
    before = resident("VmRSS")
    eb.plan(sizes, 8192, layout=sys.argv[1], ranks=64)
    print(f"{(resident('VmHWM') - before) / len(sizes):.1f}")
