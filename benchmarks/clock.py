"""Timing that is fair to each peer."""

import time

import numpy as np


def best_times(*jobs, rounds=3):
    return _times(jobs, rounds).min(axis=0)


def median_times(*jobs, rounds=3):
    return np.median(_times(jobs, rounds), axis=0)


def _times(jobs, rounds):
    """The jobs take turns, so that a slow spell of the machine falls on all of them."""
    times = []
    for _ in range(rounds):
        for job in jobs:
            start = time.perf_counter()
            result = job()
            times.append(time.perf_counter() - start)
            del result  # a peer does not pay for freeing its lists
    return np.reshape(times, (rounds, -1))
