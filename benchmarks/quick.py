"""`run.py --quick` runs every table on a little data, to show that it still runs. Its figures then mean nothing."""

import os

VARIABLE = "EVENBATCH_QUICK_BENCHMARKS"  # so that the processes that a table starts are quick too


def amount(full, quick):
    return quick if os.environ.get(VARIABLE) else full


ROUNDS = amount(3, 1)
