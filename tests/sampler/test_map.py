import itertools

import corpora
import numpy as np
import pytest
import torch

import evenbatch as eb

WORDS = ["x" * (number * 7 % 40) + str(number) for number in range(500)]


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("window", [1, 4, 256])
def test_results_come_in_order_from_batches_within_the_budget(layout, window):
    def upper(words):
        sizes = [len(word) for word in words]
        assert len(words) <= 6 and (sum(sizes) if layout == "packed" else len(sizes) * max(sizes)) <= 100
        return [word.upper() for word in words]

    results = eb.map(upper, iter(WORDS), 100, layout=layout, window=window, max_samples=6)
    assert list(results) == [word.upper() for word in WORDS]


def test_endless_items_are_read_lazily():
    numbers = itertools.count()
    results = eb.map(lambda batch: torch.tensor(batch) * 2, numbers, 40, size=lambda _: 10, window=5)
    assert next(numbers) == 0
    assert [int(result) for result in itertools.islice(results, 3)] == [2, 4, 6]
    assert next(numbers) < 30


def test_the_largest_batch_runs_first_and_an_oversize_item_alone():
    seen = []
    list(eb.map(lambda batch: seen.append(batch) or batch, [*WORDS, "y" * 300], 100))
    occupied = [len(batch) * max(map(len, batch)) for batch in seen]
    assert seen[0] == ["y" * 300] and occupied[1] == max(occupied[1:])
    assert list(eb.map(list, [], 100)) == []


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda batch: batch[1:], {}, "returned 1 results for 2 items"),
        (lambda batch: (np.zeros(len(batch)), np.ones((len(batch), 3))), {}, "tuple of 2 outputs"),
        (lambda batch: {"a": 1, "b": 2}, {}, "returned a dict"),
        (lambda batch: "ab", {}, "returned a str"),
        (lambda batch: None, {}, "returned a NoneType"),
        (list, {"oversize": "drop"}, "Pass 'error' or 'alone'"),
        (list, {"oversize": "error", "budget": 2}, r"items\[1\]: the size 3 is over"),
    ],
)
def test_a_mistake_is_refused(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(eb.map(function, ["ab", "cde"], **{"budget": 10, **options}))


@pytest.mark.long
def test_embeddings_are_those_of_sentence_transformers(data):
    from embedding import embedded, model

    texts = corpora.instructions()[::6]
    np.testing.assert_allclose(embedded(texts, 1024), model().encode(texts), atol=1e-5)


def test_the_costliest_batch_by_the_given_cost_runs_first():
    def first_batch(cost):
        batches = []
        list(eb.map(lambda batch: batches.append(batch) or batch, [90] + [1] * 100, 100, size=int, cost=cost))
        return batches[0]

    assert (first_batch(None), first_batch(eb.Cost(quadratic=1))) == ([1] * 100, [90])
