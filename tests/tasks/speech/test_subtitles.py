from evenbatch.tasks import speech
from evenbatch.tasks.speech._internal import subtitle_names


def said(text, *words):
    return speech.Transcript(text, [speech.Word(word, start, start + 0.2, 1) for word, start in words])


def test_a_pause_ends_a_cue_and_markup_stays_text():
    heard = said("a <unk> 图书", ("a", 0), ("<unk>", 0.3), ("图", 3599.9996), ("书", 3600.2))
    assert speech.subtitles(heard) == (
        "1\n00:00:00,000 --> 00:00:01,000\na \u2039unk\u203a\n\n2\n01:00:00,000 --> 01:00:01,000\n图书\n\n"
    )
    assert speech.subtitles(heard, "vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:01.000\na &lt;unk&gt;\n\n")
    assert speech.subtitles(said(""), "vtt") == "WEBVTT\n\n"


def test_cues_hold_every_word_in_two_short_lines_and_never_overlap():
    words = [(f"word{number}", number / 4) for number in range(200)]
    text = " ".join(word for word, _ in words)
    cues = [cue.split("\n")[1:] for cue in speech.subtitles(said(text, *words)).strip().split("\n\n")]
    assert " ".join(line for _, *lines in cues for line in lines) == text
    assert all(len(lines) <= 2 and max(map(len, lines)) <= 42 for _, *lines in cues)
    times = [time for span, *_ in cues for time in span.split(" --> ")]
    assert times == sorted(times)


def test_no_two_files_share_a_name():
    names = subtitle_names(["x/a.wav", "x/A.mp3", "y/a.wav", "y/b.1.mp4"], "srt")
    assert [name.as_posix() for name in names] == ["x/a.wav.srt", "x/A.mp3.srt", "y/a.srt", "y/b.1.srt"]
