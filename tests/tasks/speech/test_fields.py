"""The fields of a manifest's line that change its audio."""

import json

import numpy as np
import pytest
import soundfile

from evenbatch.compat import nemo
from evenbatch.tasks import speech
from evenbatch.tasks.speech._internal import audio_of

from support.synthetic_speech import letters_in, tones

LEFT, RIGHT = "abc " * 8, "cb a" * 8  # 3.2 s


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    soundfile.write(folder / "mono.wav", tones(LEFT), 16_000)
    soundfile.write(folder / "call.wav", np.column_stack([tones(LEFT), 0.5 * tones(RIGHT)]), 16_000)
    return folder


def manifest(folder, *lines):
    (folder / "m.json").write_text(
        "\n".join(json.dumps({"audio_filepath": "call.wav", "text": "a"} | x) for x in lines)
    )
    return folder / "m.json"


def audio(folder, fields, **options):
    return audio_of(speech.read_utterances(manifest(folder, fields), **options)[0], 16_000)


@pytest.mark.parametrize(
    ("fields", "channel"),
    [
        *(({"channel": value}, 1) for value in (1, "1.0", "B", "Right", [1], "[1]")),
        *(({name: 0}, 0) for name in ("channel", "channel_selector", "Channel ID", "reference_channel")),
        ({"channels": [1]}, 1),
        *(({"channel": value}, None) for value in ("", "average", [0, 1])),
        ({"channels": 2, "num_channels": 2, "channel_id": "UC" + "x" * 22}, None),
    ],
)
def test_a_lines_channel_is_read_whatever_the_flag_says(folder, fields, channel):
    stored = soundfile.read(folder / "call.wav")[0]
    assert np.allclose(audio(folder, fields), stored.mean(1) if channel is None else stored[:, channel])
    assert np.allclose(audio(folder, fields, channel=0), stored[:, channel or 0])


@pytest.mark.parametrize(
    ("fields", "letters"),
    [
        ({"channel": 1}, LEFT),
        ({"channel": "the news"}, LEFT),
        ({"start": 0.1, "end": 0.4}, "bc "),
        ({"Start Time": "00:00:00,100", "stop": "0:00.4"}, "bc "),
        ({"start_ms": 100, "end_ms": 400, "duration": 3.2}, "bc "),
        ({"offset_ms": 100, "duration_ms": 300}, "bc "),
        ({"begin": 0.1, "duration": 0.3}, "bc "),
        ({"end": 0.2}, "ab"),
        ({"start": 0}, LEFT),
        ({"begin_time": 71.5, "end_time": 74.5}, LEFT),  # where it was cut from
        ({"start": 0.5, "end": 3.7}, LEFT),
        ({"start": 71_500, "end": 74_700}, LEFT),
        ({"start": 2, "duration": 3.2}, LEFT),
        ({"start": 1, "end": 2, "offset": 0}, LEFT),
        ({"start_time": "2024-05-01T10:00:00", "end": [1, 2]}, LEFT),
        ({"speed": 1.0, "tempo": "fast", "transforms": [], "source_lang": "en-US", "target_lang": "en"}, LEFT),
    ],
)
def test_times_are_followed_unless_they_tell_where_the_file_came_from(folder, fields, letters):
    assert letters_in(audio(folder, {"audio_filepath": "mono.wav"} | fields)) == letters


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"channel": 2}, "no channel 2"),
        *(({"channel": value}, "Give the number of one") for value in ("agent", -1, 0.5, True, [1, 1])),
        ({"channel": 0, "channel_selector": 1}, "different channels"),
        ({"start": 1}, "does not plainly give"),
        ({"start": 2, "end": 1}, "does not plainly give"),
        ({"start": 100, "end": 900}, "does not plainly give"),
        ({"start_sample": 1, "end_sample": 2}, "does not plainly give"),
        ({"start": 0.1, "end": 0.2, "duration": 2}, "does not plainly give"),
        ({"speed": 0.9}, "no effect is applied"),
        ({"noise_filepath": "mono.wav"}, "no effect is applied"),
        ({"source_lang": "de", "target_lang": "en"}, "translation"),
    ],
)
def test_a_field_that_cannot_be_followed_is_refused(folder, fields, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        audio(folder, fields)


def test_a_duration_that_drops_the_end_of_a_file_is_refused_unless_it_is_plainly_a_segment(folder):
    with pytest.raises(ValueError, match=r'line 1: "duration" is 2, .* lasts 3.2 s'):
        audio(folder, {"duration": 2})
    for lines in ([{"duration": 2, "offset": 0}], [{"duration": 2}, {"offset": 2}], [{"duration": 2.5}]):
        assert speech.read_utterances(manifest(folder, *lines))[0].duration == lines[0]["duration"]


def test_an_empty_text_gives_way_to_another_field(folder):
    assert speech.read_utterances(manifest(folder, {"text": " ", "sentence": "b"}))[0].text == "b"


def test_a_table_of_several_splits_is_refused(folder):
    assert len(speech.read_utterances(manifest(folder, {"split": "train"}, {"split": "train-other"}, {}))) == 3
    with pytest.raises(ValueError, match="mixes train, test"):
        speech.read_utterances(manifest(folder, {"split": "train"}, {"split": "test"}))


def test_nemos_dataset_follows_channels_and_loses_no_number(folder):
    labels = [*" abc", "[noise]"]
    lines = {"channel": 1, "text": "[noise] a <laugh>"}, {"channel": 0}
    dataset = nemo.AudioToCharDataset(manifest(folder, *lines), labels, 16_000)
    assert [letters_in(item[0].numpy()) for item in (dataset[0], dataset[1])] == [RIGHT, LEFT]
    assert dataset[0][2].tolist() == [4, 0, 1]
    for line, message in (({"text": "a 25"}, "Spell the numbers out"), ({"token_labels": [1]}, "token_labels")):
        with pytest.raises(ValueError, match=message):
            nemo.AudioToCharDataset(manifest(folder, line), labels, 16_000)
