# ruff: noqa: RUF001 - other scripts are the subject
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from evenbatch.tasks import speech
from evenbatch.tasks.speech._vocabulary import alphabet_of

from support.synthetic_speech import headless, manifest_of, parakeet

SCRIPTS = [
    "Привет, Ёжик — да!",
    "ΟΔΟΣ οδός",
    "İstanbul'da ılık",
    "Straße STRASSE",
    "می\u200cخواهم بروم",
    "नमस्ते दुनिया।",
    "图书馆。 在哪",
    "한국어 말",
    "cafe\u0301 l\u2019été a/b x|y",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vocabulary")


@pytest.fixture(scope="module")
def utterance(folder):
    return speech.read_utterances(manifest_of(folder, ["a" * 40]))[0]


def with_tokens(folder, tokens, kind=transformers.Wav2Vec2CTCTokenizer, **options):
    tokens = ["<pad>", "<unk>", *tokens]
    torch.manual_seed(0)
    transformers.AutoModelForCTC.from_pretrained(headless(folder / "bare", vocab_size=len(tokens))).save_pretrained(
        folder
    )
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    kind(str(folder / "vocab.json"), **options).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def models(folder):
    return {"capitals": with_tokens(folder / "capitals", "|ABC'"), "subwords": parakeet(folder / "subwords")}


def perfect(utterance, texts, loaded):
    """The tokens that are trained on, and the error rates of a model that gives just those."""
    utterances = [replace(utterance, text=text) for text in texts]
    labels = speech.SpeechTask(utterances, *loaded).batch(list(range(len(texts))), None)[1]
    frames = [np.array([[one, one, loaded[2].pad_token_id] for one in ids.tolist()]).ravel() for ids in labels]
    rates = speech.TranscriptionTask(utterances, *loaded).metric(frames)
    return [loaded[2].convert_ids_to_tokens(ids.tolist()) for ids in labels], (rates["wer"], rates["cer"])


@pytest.mark.parametrize("vocabulary", ["new", "extend"])
@pytest.mark.parametrize("model", ["capitals", "subwords"])
def test_a_perfect_model_scores_0_in_any_script_and_after_it_is_saved(utterance, models, tmp_path, model, vocabulary):
    with pytest.raises(ValueError, match=r"the model lacks.* --vocabulary extend"):
        perfect(utterance, SCRIPTS, speech.load(models[model]))
    loaded = speech.load(models[model], texts=SCRIPTS * 2, vocabulary=vocabulary)
    tokens, rates = perfect(utterance, SCRIPTS, loaded)
    assert rates == (0, 0)
    assert "".join(tokens[0]).lower().replace("▁", "|").strip("|") == "привет|ёжик|да"
    assert (len(tokens[0]) < 10) == (model == "subwords")  # too few frames for a letter each
    speech.SpeechTask([replace(utterance, text="да")], *loaded).export(tmp_path)
    assert perfect(utterance, SCRIPTS, speech.load(tmp_path)) == (tokens, rates)
    again = speech.load(models[model], texts=SCRIPTS * 2, vocabulary=vocabulary)  # as another rank would
    assert again[2].get_vocab() == loaded[2].get_vocab()
    assert all(map(torch.equal, again[0].parameters(), loaded[0].parameters()))


@pytest.mark.parametrize("vocabulary", ["new", "extend"])
@pytest.mark.parametrize("model", ["capitals", "subwords"])
def test_a_vocabulary_can_be_made_to_spell_numbers_and_symbols(utterance, models, model, vocabulary):
    texts = ["At 10:30 R&D paid 1,000.5% -4 [noise]"]
    (tokens,), rates = perfect(utterance, texts, speech.load(models[model], texts=texts, vocabulary=vocabulary))
    assert "".join(tokens).lower().replace("▁", "|").strip("|") == "at|10:30|r&d|paid|1,000.5%|-4" and rates == (0, 0)


@pytest.mark.parametrize("model", ["capitals", "subwords"])
def test_extending_changes_no_label_and_no_transcript(utterance, models, model):
    before, after = speech.load(models[model]), speech.load(models[model], texts=SCRIPTS * 2, vocabulary="extend")
    assert perfect(utterance, ["ab cab a"], before) == perfect(utterance, ["ab cab a"], after)
    assert before[2].get_vocab().items() < after[2].get_vocab().items()
    assert speech.transcribe([utterance.path], *before) == speech.transcribe([utterance.path], *after)


@pytest.mark.parametrize(
    ("tokens", "text", "expected"),
    [
        (["|", "tʃ", "aɪ", "a", "n"], "Tʃaɪn, aɪ na", "tʃ aɪ n | aɪ | n a"),
        (["|", "A", "[noise]"], "a [NOISE] <unk> a", "A | [noise] | <unk> | A"),
        (["|", "a", "A", "."], "Aa. a!", "A a . | a"),
        ([*"图书馆"], "图书 馆。", "图 书 馆"),
        (["|", *"\u1112\u1161\u11ab"], "한", "\u1112 \u1161 \u11ab"),
    ],
)
def test_the_models_own_tokens_are_kept(utterance, tmp_path, tokens, text, expected):
    assert perfect(utterance, [text], speech.load(with_tokens(tmp_path, tokens))) == ([expected.split()], (0, 0))


def test_subwords_and_phonemes_are_the_tokenizers(utterance, models, tmp_path):
    assert perfect(utterance, ["Ab, cab"], speech.load(models["subwords"])) == ([["▁ab", "▁", "ca", "b"]], (0, 0))
    model = with_tokens(tmp_path, ["tʃ", "aɪ", "n"], transformers.Wav2Vec2PhonemeCTCTokenizer, do_phonemize=False)
    assert perfect(utterance, ["tʃ aɪ n", "tʃaɪn"], speech.load(model)) == ([["tʃ", "aɪ", "n"]] * 2, (0, 0))


@pytest.mark.parametrize("text", ["a 25 b", "a & b", "cab%", "cáb", "привет"])
def test_one_word_that_cannot_be_spelt_in_a_large_corpus_is_refused_or_its_utterance_skipped(utterance, models, text):
    utterances = [replace(utterance, text="Abc, ca'b! " * 5)] * 200 + [replace(utterance, text=text)]
    loaded = speech.load(models["capitals"])
    with pytest.raises(ValueError, match=r"1 of 201 transcripts .* --skip-unusable"):
        speech.SpeechTask(utterances, *loaded)
    assert speech.SpeechTask(utterances, *loaded, skip_unusable=True).utterances == utterances[:200]


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("[noise] a<SIL>b {breath} (Laughs) [background noise] ++um++ c", "a b c"),
        ("a (cab) [a cab] a < b", "a cab a cab a < b"),
        ("cab,bac a.b.c. a...b “a”'b", "cab bac a b c a b a'b"),
        ("3.5, 1,000 at 10:30. -4 .5 1-2", "3.5 1,000 at 10:30 -4 .5 1 2"),
        ("\u2018a cab\u2019 'b, c!' 'a cab' c'b", "a cab b c 'a cab' c'b"),
        ("\uff21\uff42 c", "ab c"),
        ("图书,馆", "图书馆"),
    ],
)
def test_a_reference_has_the_words_that_were_said(models, text, reference):
    model, _, tokenizer = speech.load(models["capitals"])
    assert alphabet_of(model, tokenizer).reference(text) == reference


@pytest.mark.parametrize("vocabulary", ["new", "extend"])
def test_a_vocabulary_learns_the_point_of_a_number_and_not_a_full_stop_or_a_tag(utterance, models, vocabulary):
    texts = ["[noise] a 3.5.", "b,c. 35"]
    loaded = speech.load(models["capitals"], texts=texts, vocabulary=vocabulary)
    tokens, rates = perfect(utterance, texts, loaded)
    assert ([" ".join(row).lower() for row in tokens], rates) == (["a | 3 .5", "b | c | 3 5"], (0, 0))
    assert "n" not in "".join(loaded[2].get_vocab().keys() - {"<unk>"}).lower()


@pytest.mark.parametrize(("kind", "message"), [("whisper", "pads every clip to 30 s"), ("bert", "no CTC form")])
def test_a_model_with_no_ctc_form_is_refused_plainly(tmp_path, kind, message):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        speech.load(tmp_path)
