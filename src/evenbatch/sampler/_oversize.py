"""What a mixture and a stream say of a sample that is over the budget."""

from evenbatch.planning._internal import Problem

OVERSIZE_REMEDY = 'Raise the budget, or pass oversize="drop" or "alone".'


def over_budget(problem: Problem, sample: int) -> str:
    """Say why a sample does not fit."""
    column = int((problem.sizes[sample] > [dimension.largest for dimension in problem.dimensions]).argmax())
    dimension, where = problem.dimensions[column], f" in dimension {column}" * (len(problem.dimensions) > 1)
    rounding = f", rounded up to a multiple of {dimension.multiple_of}," * (dimension.multiple_of > 1)
    size = float(problem.sizes[sample, column])
    return f"the size {size:.15g}{where}{rounding} is over the budget of {dimension.ceiling:.15g}."
