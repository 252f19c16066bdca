import math
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader

from evenbatch.compat import nemo

from support.synthetic_speech import manifest_of, subwords, tarred, tones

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


def test_each_loop_has_a_new_shuffle_that_the_ranks_share_and_a_peek_has_not():
    samplers = [nemo.SemiSortBatchSampler(rank, 2, DURATIONS[:320], 16) for rank in range(2)]
    loops = []
    for _ in range(3):
        next(iter(DataLoader(np.arange(320), batch_size=None, sampler=samplers[0], num_workers=1)))
        loops.append([batch for sampler in samplers for batch in sampler])
        assert sorted(sample for batch in loops[-1] for sample in batch) == list(range(320))
    assert len({frozenset(map(frozenset, loop)) for loop in loops}) == 3
    samplers[0].set_epoch(0)
    assert list(samplers[0]) == loops[0][:10]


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
        ({"parser": "base", "unk_index": 26}, "it'sz  cafzz co"),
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
    "options",
    [{"trim": True}, {"int_values": True}, {"augmentor": {"impulse": {}}}, {"channel_selector": [0]}, {"parser": "de"}],
)
def test_an_unsupported_argument_is_refused_by_name(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nemo.AudioToCharDataset(manifest_of(tmp_path, ["a"]), LABELS, 16_000, **options)


def test_a_channel_is_selected(tmp_path):
    path = manifest_of(tmp_path, ["a"])
    soundfile.write(tmp_path / "0.wav", np.column_stack([tones("a"), tones("b")]), 16_000)
    audio = nemo.AudioToCharDataset(path, LABELS, 16_000, channel_selector=1)[0][0]
    assert np.allclose(audio, tones("b"), atol=1e-4)


def test_subwords_come_from_nemos_tokenizer_or_from_transformers(tmp_path):
    path = manifest_of(tmp_path, ["ab ca", "c"])
    own = SimpleNamespace(text_to_ids=lambda text: [len(word) + 10 for word in text.split()], bos_id=1, eos_id=-1)
    assert nemo.AudioToBPEDataset(path, own, 16_000)[0][2].tolist() == [1, 12, 12]
    dataset = nemo.AudioToBPEDataset(path, own, 16_000, use_start_end_token=False)
    assert dataset.collate_fn(dataset[[0, 1]])[2].tolist() == [[12, 12], [11, 0]]
    dataset = nemo.AudioToBPEDataset(path, subwords(), 16_000)
    assert dataset.collate_fn(dataset[[0, 1]])[2].tolist() == [[6, 1, 7], [1, 4, 8]]


SHARDS = [["a", "ab", "abc"], ["b", "bc", "bca"], ["c", "ca", "cab"], ["aa", "bb", "cc"]]


def tarred_texts(folder, tars="audio_{0..3}.tar", manifests="tarred_audio_manifest.json", workers=0, **options):
    dataset = nemo.TarredAudioToCharDataset(f"{folder}/{tars}", f"{folder}/{manifests}", LABELS, 16_000, **options)
    texts = []
    for audio, _, tokens, _ in DataLoader(dataset, batch_size=None, num_workers=workers):
        texts.append("".join(LABELS[token] for token in tokens))
        assert np.allclose(audio, tones(texts[-1]), atol=1e-4)
    return texts


def test_a_tarred_set_is_shared_among_ranks_and_workers(tmp_path, caplog):
    tarred(tmp_path, SHARDS)
    every = [text for shard in SHARDS for text in shard]
    assert tarred_texts(tmp_path, "audio__OP_0..3_CL_.tar", "sharded_manifests/manifest_{0..3}.json") == every
    assert tarred_texts(tmp_path, global_rank=1, world_size=2) == every[6:]
    assert tarred_texts(tmp_path, global_rank=1, world_size=2, shard_strategy="replicate") == every
    assert sorted(tarred_texts(tmp_path, workers=2, shuffle_n=4, world_size=2)) == sorted(every[:6])
    shares = [tarred_texts(tmp_path, global_rank=rank, world_size=5) for rank in range(5)]
    assert {len(share) for share in shares} == {3} and {text for share in shares for text in share} == set(every)
    assert "3 of 12 are served twice" in caplog.text
    assert tarred_texts(tmp_path, "audio_1.tar", min_duration=0.2) == ["bc", "bca"]
    assert "Left out 9 lines whose audio is in none of the tar files" in caplog.text
    torch.manual_seed(0)
    first, second = (tarred_texts(tmp_path, shuffle_n=4) for _ in range(2))
    assert first != second and sorted(first) == sorted(every)


def test_a_config_gives_a_dataset_and_its_sampler_and_letters_with_no_label_are_refused(tmp_path):
    path = manifest_of(tmp_path, ["a", "ab", "abc", "abca", "abcab"])
    config = {"manifest_filepath": str(path), "labels": LABELS, "sample_rate": 8000, "max_duration": 0.45}
    config |= {"batch_size": 2, "shuffle": False, "randomization_factor": 0, "num_workers": 4}
    dataset = nemo.get_char_dataset(config)
    ranks = [SimpleNamespace(global_rank=rank, world_size=2) for rank in range(2)]
    served = [sorted(batch) for model in ranks for batch in nemo.get_semi_sorted_batch_sampler(model, dataset, config)]
    assert sorted(served) == [[0, 1], [2, 3]] and dataset[1][1] == 1600

    nemo.write_manifest(path, [{"audio_filepath": "0.wav", "text": "A b"}])
    with pytest.raises(ValueError, match=r"such as A, .*normalize_transcripts"):
        nemo.get_char_dataset(config)
    assert nemo.get_char_dataset(config | {"normalize_transcripts": True})[0][2].tolist() == [1, 0, 2]


def test_the_error_rate_is_the_edit_distance_over_the_references_length():
    def distance(first, second):
        row = list(range(len(second) + 1))
        for count, item in enumerate(first, 1):
            above, row = row, [count]
            for at, other in enumerate(second):
                row.append(min(above[at] + (item != other), above[at + 1] + 1, row[-1] + 1))
        return row[-1]

    rng = np.random.default_rng(0)
    for _ in range(40):
        heard, said = (["".join(rng.choice(list("aA \t"), rng.integers(9))) for _ in range(4)] for _ in range(2))
        for use_cer, split in ((False, str.split), (True, list)):
            edits = sum(map(distance, map(split, heard), map(split, said)))
            assert nemo.word_error_rate(heard, said, use_cer) == edits / sum(len(split(text)) for text in said)
    assert nemo.word_error_rate(["a"], [" "]) == nemo.word_error_rate([], []) == math.inf


def test_an_augmentor_changes_the_audio_as_nemos_does(tmp_path):
    path, clean = manifest_of(tmp_path, ["aaaaa"]), tones("aaaaa")
    soundfile.write(tmp_path / "hum.wav", tones("c" * 20), 16_000)
    nemo.write_manifest(tmp_path / "noise.json", [{"audio_filepath": "hum.wav", "duration": 2, "text": ""}])

    def drawn(augmentor, count=1):
        dataset = nemo.AudioToCharDataset(path, LABELS, 16_000, augmentor=augmentor)
        random.seed(0)
        items = [dataset[0] for _ in range(count)]
        assert all(len(audio) == length and audio.dtype == torch.float32 for audio, length, _, _ in items)
        return [item[0].numpy() for item in items]

    def level(samples):
        return 20 * np.log10(np.std(samples))

    speed = nemo.AudioAugmentor([(0.9, nemo.SpeedPerturbation(16_000, "kaiser_fast", 1, 1.5, num_rates=3))])
    lengths = list(map(len, drawn(speed, 20)))
    assert set(lengths) == {8000, 10_000, 12_000} and speed.max_augmentation_length(8000) == 12_000
    assert list(map(len, drawn(speed, 20))) == lengths
    (audio,) = drawn({"gain": {"prob": 1, "min_gain_dbfs": -6, "max_gain_dbfs": -6}})
    assert level(audio) - level(clean) == pytest.approx(-6, abs=0.01)
    (audio,) = drawn({"white_noise": {"prob": 1, "min_level": -30, "max_level": -29}, "gain": {"prob": 0}})
    assert level(audio - clean) == pytest.approx(-30, abs=0.2)
    noise = {"prob": 1, "manifest_path": str(tmp_path / "noise.json"), "min_snr_db": 12, "max_snr_db": 12}
    (audio,) = drawn(nemo.process_augmentations({"noise": noise}))
    assert level(clean) - level(audio - clean) == pytest.approx(12, abs=0.05)
