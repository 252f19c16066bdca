"""Move a call's items to the ranks that encode them, and their outputs back."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenbatch.distributed._exchange import Spec, exchange
from evenbatch.distributed._items import Offer
from evenbatch.distributed._nesting import Path, at, columns_of, leaves_of, records_of, replaced


class Job(NamedTuple):
    """An item that a rank encodes."""

    home: int  # the rank that was given it
    number: int  # among that rank's items
    wanted: bool = True  # False for the copy that an idle rank encodes, whose output goes nowhere


class Dispatch(NamedTuple):
    """Who encodes what in one call, as this rank sees it."""

    jobs: list[list[Job]]  # of each rank, its own items first
    rank: int
    group: Any

    def send_items(self, items: list[tuple[Tensor, ...]], offers: list[Offer], device: torch.device) -> list[Tensor]:
        """Return the tensors of all the items that this rank encodes, end to end."""
        all_specs = [specs for offer in offers for specs in offer.specs]
        needs_grad = [any(spec.requires_grad for spec in part) for part in zip(*all_specs, strict=True)]

        def specs_of(job: Job) -> list[Spec]:
            offered = zip(offers[job.home].specs[job.number], needs_grad, strict=True)
            return [replace(spec, requires_grad=needed and job.wanted) for spec, needed in offered]

        kept, outgoing, awaited = [], [], []
        for worker, jobs in enumerate(self.jobs):
            for job in jobs:
                if job.home == self.rank:
                    for tensor, spec in zip(items[job.number], specs_of(job), strict=True):
                        if worker == self.rank:
                            kept.append((tensor, spec))
                        else:
                            outgoing.append((tensor, worker, spec))
                elif worker == self.rank:
                    awaited += [(job.home, spec) for spec in specs_of(job)]
        stayed, arrived = exchange(kept, outgoing, awaited, self.group, device)
        return stayed + arrived

    def return_outputs(self, output: Any, outlines: list[Any], listed: bool, items: Any) -> tuple[Any, bool]:
        """Return the output for this rank's `items`, and whether any tensor of rows in it has a gradient.

        `output` is for the items that it encoded. `outlines` describe every rank's, and `listed` is `columns_of`'s.
        """
        columns = list(columns_of(outlines, [len(jobs) for jobs in self.jobs], listed))
        row_columns = [path for path in columns if isinstance(at(output, path), Tensor)]
        has_grad = [any(at(outline, path).requires_grad for outline in outlines) for path in row_columns]
        # An input with no rows gets an empty gradient, or a layer before the encoder would look unused.
        empty_inputs = [items] if isinstance(items, Tensor) and not len(items) and Spec.of(items).requires_grad else []
        # A rank with no items is given columns with no rows. They pass through the exchange, to tie its loss to it.
        no_rows = [
            _without_rows(at(output, path), needed, bool(empty_inputs))
            for path, needed in zip(row_columns, has_grad, strict=True)
        ]

        kept, outgoing = self._encoded_here(output, columns)
        records = self._records_due(outlines, columns)
        awaited = [
            (worker, leaf)
            for worker, record in records.values()
            for leaf in record
            if worker != self.rank and isinstance(leaf, Spec)
        ]
        device = next((leaf.device for leaf in leaves_of(output) if isinstance(leaf, Tensor)), torch.device("cpu"))
        stayed, arrived = map(iter, exchange(no_rows + kept, outgoing, awaited, self.group, device, empty_inputs))

        empty_columns = {path: next(stayed) for path in row_columns}
        filled = {}
        for number, (worker, record) in records.items():
            tensors = stayed if worker == self.rank else arrived
            filled[number] = [next(tensors) if isinstance(leaf, Spec) else leaf for leaf in record]
        in_order = [iter(filled[number]) for number in sorted(filled)]
        return _assembled(output, columns, empty_columns, in_order), any(has_grad)

    def _encoded_here(
        self, output: Any, columns: list[Path]
    ) -> tuple[list[tuple[Tensor, Spec]], list[tuple[Tensor, int, Spec]]]:
        """The output's tensors that stay, and those that go to their items' homes."""
        jobs, kept, outgoing = self.jobs[self.rank], [], []
        for job, record in zip(jobs, records_of(output, columns, len(jobs)), strict=True):
            tensors = [leaf for leaf in record if isinstance(leaf, Tensor)] if job.wanted else []
            if job.home == self.rank:
                kept += [(tensor, Spec.of(tensor)) for tensor in tensors]
            else:
                outgoing += [(tensor, job.home, Spec.of(tensor)) for tensor in tensors]
        return kept, outgoing

    def _records_due(self, outlines: list[Any], columns: list[Path]) -> dict[int, tuple[int, list[Any]]]:
        """By the number of each of this rank's items: who encoded it, and its output, with specs for the tensors."""
        due: dict[int, tuple[int, list[Any]]] = {}
        for worker, jobs in enumerate(self.jobs):
            is_due = [job.home == self.rank and job.wanted for job in jobs]
            if any(is_due):
                records = records_of(outlines[worker], columns, len(jobs))
                due |= {job.number: (worker, records[place]) for place, job in enumerate(jobs) if is_due[place]}
        return due


def _without_rows(column: Tensor, has_grad: bool, input_is_empty: bool) -> tuple[Tensor, Spec]:
    needs_grad = has_grad or (input_is_empty and column.is_floating_point())
    return column[:0], Spec((0, *column.shape[1:]), column.dtype, needs_grad)


def _assembled(output: Any, columns: list[Path], empty: dict[Path, Tensor], records: list[Iterator[Any]]) -> Any:
    """`output`, with each column made of the `records` instead. `empty` has the columns that are tensors of rows."""

    def entry(pattern: Any, record: Iterator[Any]) -> Any:
        return replaced(pattern, lambda *_: next(record), lambda _: False)

    def column(path: Path, old: Any) -> Any:
        if path in empty:
            return torch.stack([next(record) for record in records]) if records else empty[path]
        return type(old)(entry(old[0], record) for record in records) if path in columns else old

    return replaced(output, column, columns.__contains__)
