"""Time jobs that take seconds, and report how far their runs differ."""

import time

import numpy as np


def timed(*jobs, rounds=3, clock=time.perf_counter):
    """Each job's times, and its last result. They take turns, so that a slow spell falls on all of them."""
    times, results = np.zeros((len(jobs), rounds)), [None] * len(jobs)
    for turn in range(rounds):
        for at, job in enumerate(jobs):
            start = clock()
            results[at] = job()
            times[at, turn] = clock() - start
    return times, results


def spread(values):
    return f"{np.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
