import json
import os
import shutil

import pytest
import torch

from evenbatch.compat.haystack import FARMReader
from evenbatch.tasks import qa

from support.synthetic_qa import READER, SHORT


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(READER, tmp_path / "reader")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["language_model.bin", "prediction_head_0.bin"])
def test_weights_that_would_run_code_are_refused(folder, name):
    torch.save({"weight": Payload()}, folder / name)
    with pytest.raises(ValueError, match=f"{name} is damaged, or holds more than tensors"):
        qa.load(folder)
    assert not (folder.parent / "ran").exists()


def test_code_that_a_config_names_is_not_run(folder):
    (folder / "own.py").write_text("import os; os.mkdir('ran')")
    classes = {"AutoConfig": "own.A", "AutoModelForQuestionAnswering": "own.B", "AutoTokenizer": ["own.C", "own.D"]}
    edit(folder / "language_model_config.json", auto_map=classes)
    edit(folder / "tokenizer_config.json", auto_map=classes)
    assert qa.ask("what?", "one red two", *qa.load(folder), SHORT)[0].answer == "red"
    assert not (folder.parent / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: edit(at / "language_model_config.json", num_hidden_layers=2), "do not fit its config"),
        (lambda at: edit(at / "language_model_config.json", model_type="mine"), '"model_type" mine'),
        (lambda at: edit(at / "prediction_head_0_config.json", name="TextSimilarityHead"), "has TextSimilarityHead"),
        (lambda at: (at / "prediction_head_0.bin").unlink(), "has no head"),
        (lambda at: (at / "language_model.bin").write_text("version 1"), "is damaged"),
        (lambda at: [(at / name).unlink() for name in ("vocab.txt", "tokenizer.json")], "has no tokenizer"),
    ],
)
def test_a_folder_that_is_not_a_whole_reader_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(ValueError, match=message):
        qa.load(folder)


def test_an_older_folder_with_only_a_vocabulary_loads(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    edit(folder / "processor_config.json", lower_case=False)
    weights = torch.load(folder / "language_model.bin") | {"embeddings.position_ids": torch.arange(32)}
    torch.save(weights, folder / "language_model.bin", _use_new_zipfile_serialization=False)
    assert qa.load(folder)[1].tokenize("red Red") == ["red", "[UNK]"]


def test_of_two_models_in_a_folder_the_one_saved_over_the_other_or_named_is_used(folder):
    def bias(source):
        return qa.load(source)[0].qa_outputs.bias.tolist()

    old, reader = bias(folder), FARMReader(folder, max_seq_len=16)
    reader.inferencer.model.prediction_heads[0].bias.data.fill_(7)
    reader.save(folder)
    assert bias(folder) == [7, 7] != bias(folder / "language_model.bin") == old
    torch.save(dict(reversed(torch.load(folder / "prediction_head_0.bin").items())), folder / "prediction_head_0.bin")
    with pytest.raises(ValueError, match="holds two models"):  # as if Haystack had saved there since
        bias(folder)
    assert bias(folder / "config.json") == [7, 7]
