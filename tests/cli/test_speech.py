from pathlib import Path

import numpy as np
import soundfile
import transformers

from support.synthetic_speech import headless, tones


def test_from_a_folder_to_transcripts_of_speech_that_it_has_not_heard(cli):
    Path("audio").mkdir()
    rng = np.random.default_rng(0)
    for number in range(40):
        text = " ".join("".join(rng.permutation(list("abc"))[: rng.integers(1, 4)]) for _ in range(1 + number % 5))
        soundfile.write(f"audio/{number}.flac", tones(text * (9 if number == 4 else 1)), 16_000)
        Path(f"audio/{number}.txt").write_text(text.upper())
    assert cli("speech", "manifest", "audio", "--out", "m.json", "--json").result["utterances"] == 40
    model = headless(Path("model"), apply_spec_augment=False, feat_extract_norm="layer")
    assert "Fine-tune it first" in cli("speech", "evaluate", "m.json", "--model", model).status

    flags = ["--budget", 4, "--steps", 200, "--lr", 0.004, "--json"]
    trained = cli("speech", "train", "m.json", "--model", model, "--out", "run", *flags)
    assert (trained.result["steps"], trained.result["left_out"]["utterances"]) == (200, 1)
    assert "longer than 4 s" in trained.err
    assert cli("speech", "evaluate", "m.json", "--model", "run", "--json").result["utterances"] == 40

    texts = {"z.wav": "cab b ca bac", "a.wav": "ba c"}
    for name, text in texts.items():
        soundfile.write(name, tones(text, 44_100), 44_100)
    heard = cli("speech", "transcribe", *texts, "--model", "run", "--json").result["transcripts"]
    assert list(heard.items()) == list(texts.items())
    plain = transformers.pipeline("automatic-speech-recognition", "run")
    assert plain(tones("ba c").astype(np.float32))["text"] == "ba c"
    assert "no file missing.wav" in cli("speech", "transcribe", "missing.wav", "--model", "run").status
