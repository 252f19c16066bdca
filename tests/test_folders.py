import json
from pathlib import Path

import pytest

from evenbatch._support.reading.folders import MixedSplitsError, files_under, grouped_shards, shards_in


@pytest.fixture
def folder(tmp_path):
    def make(names):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    return make


def names(paths, root):
    return " ".join(path.relative_to(root).as_posix() for path in paths)


def test_a_walk_is_in_order_of_name_skips_hidden_files_and_ends_despite_a_loop(folder):
    root = folder("b a/z a/._z .git/x c/d/e")
    (root / "c/back").symlink_to(root)
    assert names(files_under(root), root) == "a/z b c/d/e"


def test_shards_are_in_counting_order_without_what_describes_them(folder):
    root = folder("README.md load.py data/part-10.jsonl.gz data/part-2.jsonl.gz data/_SUCCESS")
    assert names(shards_in(root), root) == "data/part-2.jsonl.gz data/part-10.jsonl.gz"


def test_a_saved_dataset_is_the_files_that_it_lists(folder):
    root = folder("dataset_dict.json train/dataset_info.json train/data-0.arrow train/stale.arrow")
    (root / "train/state.json").write_text(json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    assert names(shards_in(root / "train"), root) == names(shards_in(root), root) == "train/data-0.arrow"


@pytest.mark.parametrize(
    "files", ["train/a.txt test/b.txt", "c4-train.0.json.gz c4-validation.0.json.gz", "train.txt valid.txt"]
)
def test_a_folder_of_both_splits_is_refused(folder, files):
    root = folder(files)
    with pytest.raises(MixedSplitsError, match="both training and held-out") as refusal:
        shards_in(root)
    assert names(refusal.value.training, root) == files.split()[0]


def test_the_titles_of_texts_are_no_splits(folder):
    assert len(shards_in(folder("train-travel.txt test-cricket.txt"))) == 2


def test_files_that_differ_in_a_count_are_one_dataset():
    paths = list(map(Path, ["web-00.bin", "2023.txt", "web-01.bin", "2024.txt", "code/web-02.bin", "a.bin"]))
    assert grouped_shards(paths) == [[paths[0], paths[2]], [paths[1]], [paths[3]], [paths[4]], [paths[5]]]
