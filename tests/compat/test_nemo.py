import math
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader

from evenbatch.compat import nemo

from support.synthetic_speech import manifest_of

LABELS = [*" abcdefghijklmnopqrstuvwxyz'"]
DURATIONS = np.random.default_rng(0).uniform(1, 17, 2003)


def batches(rank=0, ranks=1, durations=DURATIONS, size=16, epoch=0, **options):
    sampler = nemo.SemiSortBatchSampler(rank, ranks, durations, size, **options)
    sampler.set_epoch(epoch)
    served = list(sampler)
    assert len(served) == len(sampler)
    return served


def test_ranks_have_nemos_length_and_repeat_a_sample_only_for_an_empty_slot():
    rng = np.random.default_rng(0)
    for _ in range(150):
        samples, size, ranks = (int(rng.integers(low, high)) for low, high in ((0, 90), (1, 12), (1, 6)))
        options = {"drop_last": bool(rng.integers(2)), "batch_shuffle": bool(rng.integers(2))}
        shares = [batches(rank, ranks, DURATIONS[:samples].tolist(), size, **options) for rank in range(ranks)]
        kept = samples - samples % size * options["drop_last"]
        assert {len(share) for share in shares} == {math.ceil(math.ceil(kept / size) / ranks)}
        assert all(0 < len(batch) <= size for share in shares for batch in share)
        served = Counter(sample for share in shares for batch in share for sample in batch)
        assert (len(served), served.total()) == (kept, max(kept, len(shares[0]) * ranks))


def test_the_noise_gives_the_padding_of_nemos_method():
    def paid(cut):
        return sum(len(batch) * DURATIONS[batch].max() for batch in cut)

    for factor in (0, 0.1, 0.5):
        noise = np.random.default_rng(1).uniform(-1, 1, len(DURATIONS)) * np.ptp(DURATIONS) * factor / 2
        theirs = np.split(np.argsort(DURATIONS + noise), range(16, len(DURATIONS), 16))
        assert paid(batches(randomization_factor=factor)) == pytest.approx(paid(theirs), rel=0.01)


def test_the_dropped_samples_are_drawn_anew_and_logged_with_no_global_state(caplog):
    before = np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002
    first, again, second = (batches(epoch=epoch, drop_last=True) for epoch in (0, 0, 1))
    assert first == again and set(np.ravel(first)) != set(np.ravel(second))
    assert "leaves 3 of 2003 samples out of epoch 1" in caplog.text
    assert (np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before  # noqa: NPY002


def test_a_loader_gives_each_utterances_audio_and_tokens_padded(tmp_path):
    texts = ["abc", "a", "cab ba", "bb", "c a b c"]
    dataset = nemo.AudioToCharDataset(
        str(manifest_of(tmp_path, texts)), LABELS, 16_000, eos_id=40, return_sample_id=True
    )
    durations = [sample.duration for sample in dataset.manifest_processor.collection.data]
    assert durations == pytest.approx([len(text) / 10 for text in texts])
    sampler, seen = nemo.SemiSortBatchSampler(0, 1, durations, 3), []
    loader = DataLoader(
        dataset, batch_size=None, sampler=sampler, collate_fn=lambda items: nemo._speech_collate_fn(items, 99)
    )
    for batch in loader:
        assert [part.dtype for part in batch] == [torch.float32, torch.int64, torch.int64, torch.int64, torch.int32]
        for audio, length, tokens, count, index in zip(*batch, strict=True):
            assert (
                np.array_equal(audio[:length], soundfile.read(tmp_path / f"{index}.wav")[0])
                and not audio[length:].any()
            )
            assert tokens.tolist() == [*map(LABELS.index, texts[index]), 40] + [99] * (len(tokens) - count)
            seen.append(int(index))
    assert sorted(seen) == list(range(5))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "it's cafe and co"),
        ({"parser": "base"}, "it's  caf co"),
        ({"normalize": False, "unk_index": 26}, "zt'sz  zafzz co"),
    ],
)
def test_text_is_cleaned_as_the_parser_says(tmp_path, options, expected):
    manifest_of(tmp_path, ["a"])
    nemo.write_manifest(tmp_path / "m.json", records := [{"audio_filepath": "0.wav", "text": "It's,  Café& co"}])
    assert nemo.read_manifest(tmp_path / "m.json") == records
    dataset = nemo.AudioToCharDataset(tmp_path / "m.json", LABELS, 8000, **options)
    assert ("".join(LABELS[token] for token in dataset[0][2]), dataset[0][1]) == (expected, 800)


def test_a_duration_past_the_files_end_is_kept_and_the_audio_read_to_the_end(tmp_path):
    nemo.write_manifest(path := manifest_of(tmp_path, ["a"]), [{"audio_filepath": "0.wav", "duration": 9, "text": "a"}])
    dataset = nemo.AudioToCharDataset(path, LABELS, 16_000)
    assert (dataset.get_manifest_sample(0).duration, dataset[0][1]) == (9, 1600)


def test_filters_and_several_manifests(tmp_path):
    path = manifest_of(tmp_path, ["a", "abc", "abcabc"])
    dataset = nemo.AudioToCharDataset(f"{path},{path}", LABELS, 16_000, min_duration=0.3, max_duration=0.6, max_utts=3)
    assert [sample.text_raw for sample in dataset.manifest_processor.collection] == ["abc", "abcabc", "abc"]


@pytest.mark.parametrize(
    "options", [{"trim": True}, {"int_values": True}, {"augmentor": 1}, {"channel_selector": 0}, {"parser": "de"}]
)
def test_an_unsupported_argument_is_refused_by_name(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nemo.AudioToCharDataset(manifest_of(tmp_path, ["a"]), LABELS, 16_000, **options)
