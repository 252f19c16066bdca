"""Find this rank's state among those that were saved, or make it from all of them if the ranks have changed."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from evenbatch.sampler._codec import decoding, sealed
from evenbatch.sampler.stream._parts import Deal, redealt
from evenbatch.sampler.stream._shard_reader import deal_in, entry_of
from evenbatch.sampler.stream._state import UNREAD_SOURCE, check_state, positions_in

_State = Mapping[str, Any]


def state_of_rank(saved: _State | Sequence[_State], sources: Collection[str], rank: int, ranks: int) -> _State:
    states: Sequence[Any] = saved if isinstance(saved, list | tuple) and saved else [saved]
    for state in states:
        check_state(state)
    if any(state["ranks"] != ranks for state in states):
        _check_are_shards(states, sources, ranks)
        return _redealt(_one_of_each_rank(states, ranks), sources, rank, ranks)
    for state in states:
        if state["rank"] == rank:
            return state
    raise ValueError(f"state is rank {states[0]['rank']}'s, and this is rank {rank}. Save and load one a rank.")


def _check_are_shards(states: Sequence[_State], sources: Collection[str], ranks: int) -> None:
    for state in states:
        if any(name in sources and entry["read"] and "shards" not in entry for name, entry in state["sources"].items()):
            raise ValueError(
                f"state was saved on {state['ranks']} ranks, and there are {ranks}, so each has another share of the "
                f"samples. Resume on {state['ranks']}, or start the stream again. Only a stream of evenbatch.Shards "
                "resumes on any ranks."
            )


def _one_of_each_rank(states: Sequence[_State], ranks: int) -> list[_State]:
    saved_ranks = states[0]["ranks"]
    if sorted((state["rank"], state["ranks"]) for state in states) != [(n, saved_ranks) for n in range(saved_ranks)]:
        raise ValueError(
            f"state was saved on {saved_ranks} ranks, and there are {ranks}. Give each rank a list with the states of "
            f"all {saved_ranks}."
        )
    return sorted(states, key=lambda state: state["rank"])


def _redealt(states: list[_State], sources: Collection[str], rank: int, ranks: int) -> _State:
    """Ranks that do not communicate each end with their own share, so some may be past the epoch's end."""
    epoch = min(state["epoch"] for state in states)
    current = [state for state in states if state["epoch"] == epoch]
    ended = [state for state in states if state["epoch"] == epoch + 1 and state.get("after_end")]
    steps = {state["step"] + state["done"] for state in current}
    begun = {bool(state["sources"]) for state in current}
    if len(current) + len(ended) < len(states) or len(begun) > 1 or (len(steps) > 1 and True in begun):
        raise ValueError("The states are not from one step of one run. Save every rank's after the same step.")

    entries: dict[str, Any] = {}
    source_states: dict[str, Any] = {}
    for name, entry in current[0]["sources"].items():
        if name not in sources:  # for the stream to say that it is gone
            entries[name], source_states[name] = entry, None
        elif "shards" in entry:
            with decoding():
                entries[name], source_states[name] = _redealt_source(name, current, ended, rank, ranks)
    window = {"step": max(steps), "done": 0, "batches": 0, "last": False, "reach": 1.0}
    position = {"rank": rank, "ranks": ranks, "sources": entries, "source_states": source_states}
    return sealed("stream", {**current[0], **window, **position})


def _check_one_deal(deals: list[Deal]) -> None:
    """In one run, a shard that is not cut into stripes belongs to one rank."""
    holders = Counter(shard for deal in deals for shard in set().union(deal.parts, *deal.lanes))
    for deal in deals:
        for shard in set().union(*deal.lanes):
            if holders[shard] > 1 and not (shard in deal.parts and deal.parts[shard].is_shared):
                raise ValueError(
                    f"Two of the states hold shard {shard}, so they are not from one run with one seed. Pass the "
                    "states that all the ranks of one run saved together."
                )


def _redealt_source(
    name: str, current: list[_State], ended: list[_State], rank: int, ranks: int
) -> tuple[dict[str, Any], Any]:
    deals = []
    for state in current:
        entry = state["sources"][name]
        deal, shards, offsets = deal_in(entry, state["source_states"][name])
        waiting = np.isin(positions_in(entry, "held"), positions_in(entry, "waiting"))
        deal.put_back(shards[waiting], offsets[waiting])
        deals.append(deal)
    _check_one_deal(deals)
    lengths = {
        int(shard): length for state in ended for shard, length in state.get("lengths", {}).get(name, {}).items()
    }
    nothing = np.empty(0, np.int64)
    fields, states = entry_of(redealt(deals, lengths, rank, ranks), nothing, nothing, nothing)
    return UNREAD_SOURCE | fields, states
