import pickle
from collections import Counter
from itertools import islice, pairwise

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import evenbatch as eb
from evenbatch.sampler import Chunks, _chunks
from evenbatch.tensors import concat, padding_free


def documents(seed=0, count=40, longest=30):
    """No token is in two places."""
    sizes = np.random.default_rng(seed).integers(0, longest, count)
    every = [list(range(start, stop)) for start, stop in pairwise([0, *np.cumsum(sizes).tolist()])]
    return [
        {
            "input_ids": ids,
            "labels": ids,
            "position_ids": list(range(len(ids))),
            "length": len(ids),
            "text": "a" * len(ids),
        }
        for ids in every
    ]


def predictions(samples):
    return Counter(pair for sample in samples for pair in pairwise(sample["input_ids"]))


@pytest.mark.parametrize("context", [2, 3, 8, 29, 100])
def test_every_target_is_trained_once_and_a_document_that_fits_is_whole(context):
    given = documents(context)
    chunks = Chunks(given, context)
    assert predictions(chunks) == predictions(given)
    assert chunks.sizes.tolist() == [len(chunk["input_ids"]) for chunk in chunks] and chunks.sizes.max() <= context
    for chunk, number in zip(chunks, chunks.documents, strict=True):
        document, size = given[number], len(chunk["input_ids"])
        assert (chunk is document) == (document["length"] <= context)
        assert chunk == document | {"input_ids": chunk["labels"], "labels": chunk["input_ids"]} | {
            "position_ids": list(range(size)),
            "length": size,
        }


def test_every_kind_of_dataset_gives_the_same_chunks():
    given = documents()
    expected, table = list(Chunks(given, 8)), datasets.Dataset.from_list(given)
    sizes = [document["length"] for document in given]
    reordered = datasets.Dataset.from_list(given[::-1]).select(range(len(given))[::-1])
    for chunks in (Chunks(given, 8, sizes=sizes), Chunks(table, 8), Chunks(reordered, 8), Chunks(iter(given), 8)):
        assert isinstance(chunks, Chunks) and list(chunks) == expected
    assert list(pickle.loads(pickle.dumps(Chunks(table, 8)))) == expected
    ids = [chunk["input_ids"] for chunk in expected]
    for form in ("torch", "numpy"):
        assert [chunk["input_ids"].tolist() for chunk in Chunks(table.with_format(form), 8)] == ids
    assert list(Chunks(table.with_format(None, columns=["input_ids"]), 8)) == [{"input_ids": part} for part in ids]
    assert list(Chunks([document["input_ids"] for document in given], 8)) == ids
    assert list(DataLoader(Chunks(table.to_iterable_dataset(), 8), batch_size=None)) == expected


def test_a_packed_model_has_the_loss_of_each_window_alone():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=200, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    given = [
        {"input_ids": row["input_ids"], "labels": row["labels"]} for row in documents(count=6) if row["length"] > 1
    ]
    expected = 0
    for ids in (document["input_ids"] for document in given):
        for start in range(0, len(ids) - 1, 7):
            window = torch.tensor([ids[start : start + 8]])
            expected += model(window, labels=window).loss.item() * (window.shape[1] - 1)
    padding_free(model)
    chunks = Chunks(given, 8)
    loader = DataLoader(chunks, batch_sampler=eb.BatchSampler(chunks.sizes, 24, layout="packed"), collate_fn=concat)
    total = sum(model(**batch).loss.item() * int((batch["labels"] != -100).sum()) for batch in loader)
    assert total == pytest.approx(expected, rel=1e-5)


IDS = list(range(6))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [-100, -100, 2, 3, 4, 5]}, "without its question"),
        ({"labels": [0, 1, 2, 3, 4, -100]}, "without its question"),
        ({"completion_mask": [0, 0, 1, 1, 1, 1]}, "without its question"),
        ({"assistant_masks": [1, 1, 1, 0, 1, 1]}, "without its question"),
        ({"labels": [1, 2, 3, 4, 5, 6]}, "not its"),
        ({"labels": [1, 2]}, "not its"),
        ({"labels": 1}, "not its"),
        ({"attention_mask": [1, 1, 1, 1, 1, 0]}, "padded"),
        ({"position_ids": [0, 1, 2, 3, 0, 1]}, "packed"),
        ({"pixel_values": [[0.5]]}, "cannot be divided"),
        ({"input_values": [0.5] * 20}, "cannot be divided"),
        ({"cu_seqlens": [0, 2, 6]}, "cannot be divided"),
        ({"label_mask": [False] * 3 + [True] * 3}, "without its question"),
        ({"loss_weights": [0.0] * 3 + [0.5] * 3}, "without its question"),
        ({"shift_labels": [1, 2, 3, 4, 5, -100]}, "twice"),
        ({"attention_mask": [1, 1, 1, 2, 2, 2]}, "packed"),
        ({"position_ids": [IDS] * 3}, "do not count up"),
    ],
)
def test_a_document_that_cannot_be_cut_is_refused_only_if_it_is_long(fields, message):
    given = [{"input_ids": IDS} | fields]
    assert list(Chunks(given, 6)) == given
    for dataset in (given, datasets.Dataset.from_list(given)):
        with pytest.raises(ValueError, match=rf"dataset\[0\] is longer.*{message}"):
            Chunks(dataset, 4)
    with pytest.raises(ValueError, match=message):
        next(iter(Chunks(iter(given), 4)))


def test_a_weight_for_the_whole_document_goes_with_each_chunk():
    assert [chunk["loss_scale"] for chunk in Chunks([{"input_ids": IDS, "loss_scale": 0.5}], 4)] == [0.5, 0.5]


def test_a_mask_on_the_first_token_alone_is_no_prompt():
    assert len(Chunks([{"input_ids": IDS, "labels": [-100, *IDS[1:]]}], 4)) == 2


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Chunks([{"input_ids": IDS}], 1), ValueError, "context is 1"),
        (lambda: Chunks([{"text": "a"}], 4), TypeError, "Tokenize it first"),
        (lambda: Chunks(["a text"], 4), TypeError, "Tokenize it first"),
        (lambda: Chunks([{"input_ids": [IDS]}], 4), TypeError, "one list of numbers"),
        (lambda: Chunks({"train": [IDS]}, 4), TypeError, "Pass one dataset"),
        (lambda: Chunks([IDS], 4, sizes=[6, 6]), ValueError, "each of the 1 documents"),
        (lambda: Chunks([IDS], 4, sizes=[5]), ValueError, "has 6 tokens, and its size is 5"),
        (lambda: Chunks([IDS], 4, sizes=[3])[0], ValueError, "has 6 tokens, and its size is 3"),
        (lambda: Chunks(iter([IDS]), 4, sizes=[6]), ValueError, "Leave sizes out"),
        (lambda: [list(chunks) for chunks in [Chunks(iter([IDS]), 4)] * 2], ValueError, "has been read"),
    ],
)
def test_a_mistake_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def streamed(given):
    return Chunks(datasets.Dataset.from_list(given).to_iterable_dataset(num_shards=2), 5)


def test_an_iterable_resumes_after_any_chunk_and_again_after_that(monkeypatch):
    monkeypatch.setattr(_chunks, "_BETWEEN_SAVES", 4)
    given = documents(count=8)
    expected, source = list(Chunks(given, 5)), datasets.Dataset.from_list(given)
    for stride in (1, 3, 7):
        seen, state = [], None
        while len(seen) < len(expected):
            chunks = Chunks(source.to_iterable_dataset(num_shards=2), 5)
            if state:
                chunks.load_state_dict(state)
            iterator = iter(chunks)
            seen += list(islice(iterator, stride)) or [None]
            state = chunks.state_dict()
        assert seen == expected
    with pytest.raises(ValueError, match="context of 6"):
        Chunks(source.to_iterable_dataset(), 6).load_state_dict(state)


def test_a_stream_of_chunks_resumes_and_serves_a_second_epoch():
    def stream():
        return eb.Stream(streamed(given), 20, size=lambda chunk: len(chunk["input_ids"]), layout="packed", window=4)

    given = documents(count=120)
    first, seen = stream(), []
    for step in islice(first.steps(), 70):
        seen += [chunk for batch in step.batches for chunk in batch]
        state = first.state_dict()
    resumed = stream()
    resumed.load_state_dict(state)
    assert predictions(seen + [chunk for batch in resumed for chunk in batch]) == predictions(given)
    resumed.set_epoch(1)
    assert predictions(chunk for batch in resumed for chunk in batch) == predictions(given)


@pytest.mark.parametrize("taken", [1, 2, 9])
def test_an_iterable_resumes_in_a_later_pass(taken):
    given = documents(seed=1, count=8)
    chunks, resumed = streamed(given), streamed(given)
    expected = list(chunks)
    seen = list(islice(chunks, taken))
    resumed.load_state_dict(chunks.state_dict())
    assert seen + list(resumed) == expected


def test_chunks_of_shards_resume_on_other_ranks():
    def stream(rank, ranks):
        chunks = Chunks(eb.Shards(lambda number: given[number::4], 4), 5)
        return eb.Stream(
            chunks, 20, size=lambda chunk: len(chunk["input_ids"]), layout="packed", rank=rank, ranks=ranks
        )

    given = documents(count=120)
    seen, states = [], []
    for first in (stream(0, 2), stream(1, 2)):
        for step in islice(first.steps(), 9):
            seen += [chunk for batch in step.batches for chunk in batch]
            state = first.state_dict()
        states.append(state)
    resumed = stream(0, 1)
    resumed.load_state_dict(states)
    assert predictions(seen + [chunk for batch in resumed for chunk in batch]) == predictions(given)
