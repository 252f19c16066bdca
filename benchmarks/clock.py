"""Time jobs in a way that is fair to each, and report how far their runs differ."""

import time

import numpy as np


def timed(*jobs, rounds=3, clock=time.perf_counter):
    """A row of times for each job. They take turns, so that a slow spell of the machine falls on all of them."""
    times = np.zeros((len(jobs), rounds))
    for turn in range(rounds):
        for at, job in enumerate(jobs):
            start = clock()
            result = job()
            times[at, turn] = clock() - start
            del result  # a peer does not pay for freeing its lists
    return times


def median_times(*jobs, rounds=3):
    return np.median(timed(*jobs, rounds=rounds), axis=1)


def spread(values, style=".2f"):
    return f"{np.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
