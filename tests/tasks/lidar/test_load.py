import os
from pathlib import Path

import numpy as np
import pytest
import torch

from evenbatch.tasks import lidar
from evenbatch.tasks.lidar.config._mmengine import import_mmengine

from support import synthetic_lidar

FIXTURES = Path(__file__).parents[2] / "fixtures"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_published_checkpoint_loads_and_nothing_in_it_runs(tmp_path, monkeypatch, zipped):
    mmengine = import_mmengine()
    monkeypatch.chdir(tmp_path)
    model, meta = synthetic_lidar.model(), {"cfg": "import os; os.mkdir('ran')", "trap": Trap(), "seed": np.int64(3)}
    weights = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    logs = {"loss": mmengine.logging.HistoryBuffer([1.0], [1]), "config": mmengine.ConfigDict(a=1), "seen": {1}}
    torch.save(
        {"meta": meta, "state_dict": weights, "message_hub": logs}, "a.pth", _use_new_zipfile_serialization=zipped
    )
    torch.testing.assert_close(lidar.load("a.pth", model.config).state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="--config"):
        lidar.load("a.pth")
    assert not Path("ran").exists()


def test_weights_that_do_not_fit_are_named(tmp_path):
    model, path = synthetic_lidar.model(), tmp_path / "a.pth"
    weights, name = model.state_dict(), "bbox_head.conv_reg.bias"
    for stored, words in [
        (weights | {name: torch.zeros(3)}, r"conv_reg.bias is \[3\] in the file, and \[28\]"),
        (weights | {name: weights[name] / 0}, "not finite"),
        (weights | {"extra": torch.zeros(1)}, "extra"),
        ({key: value for key, value in weights.items() if key != name}, "absent in the file"),
        ([1], "no state_dict"),
    ]:
        torch.save(stored, path)
        with pytest.raises(ValueError, match=words):
            lidar.load(path, model.config)
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(ValueError, match="damaged"):
        lidar.load(path, model.config)


@pytest.mark.parametrize("name", ["pillars-1", "pillars-1.onnx"])
def test_stored_models_of_format_1_still_find_their_cars(name):
    points, cars = synthetic_lidar.scan(0)
    found = lidar.detect(points, lidar.load(FIXTURES / name))
    assert np.abs(cars[:, None] - found.boxes[found.scores > 0.4]).max(axis=2).min(axis=1).max() < 0.3


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "config.json").write_text('{"evenbatch_format": 4}')
    with pytest.raises(ValueError, match="Upgrade"):
        lidar.load(tmp_path)


def test_load_from_is_followed_if_it_is_a_file_and_otherwise_refused(tmp_path):
    def loaded(name, source=None):
        return lidar.load(source, lidar.read_config(synthetic_lidar.document() | {"load_from": name}))

    torch.save({"state_dict": (wanted := synthetic_lidar.model().state_dict())}, path := tmp_path / "a.pth")
    torch.testing.assert_close(loaded(str(path)).state_dict(), wanted)
    for name in ("https://example.org/a.pth", "open-mmlab://a", str(tmp_path / "none.pth")):
        with pytest.raises(ValueError, match=r"load_from is .*--model"):
            loaded(name)
        torch.testing.assert_close(loaded(name, path).state_dict(), wanted)


@pytest.mark.parametrize("classes", [["Cone"], ["Cone", "Pallet"], ["Cyclist", "Car"]])
@pytest.mark.parametrize("source", ["a.pth", FIXTURES / "pillars-1"])
def test_other_classes_get_a_new_head_and_keep_the_other_weights(tmp_path, caplog, classes, source):
    old = lidar.load(FIXTURES / "pillars-1")
    torch.save({"state_dict": old.state_dict(), "meta": {"CLASSES": old.config.classes}}, tmp_path / "a.pth")
    config = lidar.read_config(synthetic_lidar.document(bbox_head__num_classes=len(classes)) | {"class_names": classes})
    wanted = old.state_dict() | lidar.load(None, config).bbox_head.state_dict(prefix="bbox_head.")
    torch.testing.assert_close(lidar.load(tmp_path / source, config, to_train=True).state_dict(), wanted)
    assert "the head is made anew" in caplog.text
    caplog.clear()
    torch.testing.assert_close(lidar.load(tmp_path / source, old.config, to_train=True).state_dict(), old.state_dict())
    assert caplog.messages == []


@pytest.mark.parametrize("source", ["a.pth", FIXTURES / "pillars-1/model.safetensors", FIXTURES / "pillars-1.onnx"])
def test_classes_may_be_renamed_on_request_and_never_reordered(tmp_path, source):
    def loaded(classes, rename):
        names = {"class_names": classes, "evenbatch_rename_classes": rename}
        return lidar.load(tmp_path / source, lidar.read_config(synthetic_lidar.document() | names))

    weights = lidar.load(FIXTURES / "pillars-1").state_dict()
    torch.save({"state_dict": weights, "meta": {"dataset_meta": {"classes": ["Car", "Cyclist"]}}}, tmp_path / "a.pth")
    for classes, rename in ((["Cyclist", "Car"], True), (["Van", "car"], True), (["Auto", "Cyclist"], False)):
        with pytest.raises(ValueError, match=r"trained on \['Car', 'Cyclist'\]"):
            loaded(classes, rename)
    for classes, rename in ((["car", "CYCLIST"], False), (["Auto", "Cyclist"], True)):
        assert lidar.detect(synthetic_lidar.scan(0)[0], loaded(classes, rename)).labels[0] == classes[0]


def test_load_from_gives_a_random_head_only_to_train(tmp_path):
    settings = synthetic_lidar.document() | {"class_names": ["A", "B"], "load_from": str(FIXTURES / "pillars-1")}
    with pytest.raises(ValueError, match="to_train=True"):
        lidar.load(None, lidar.read_config(settings))
    assert lidar.load(None, lidar.read_config(settings), to_train=True).config.classes == ("A", "B")


def test_a_checkpoint_from_before_mmdet3d_1_is_told_so(tmp_path):
    model, name = synthetic_lidar.model(), "voxel_encoder.pfn_layers.0.linear.weight"
    weights = model.state_dict()
    for stored in (
        {"state_dict": weights | {name: weights[name][:, :9]}},
        {"state_dict": weights, "meta": {"config": "sizes=[[1.6, 3.9, 1.5],\n [0.7, 1.8,\n 1.7]]"}},
    ):
        torch.save(stored, tmp_path / "a.pth")
        with pytest.raises(ValueError, match=r"from before mmdet3d 1\.0"):
            lidar.load(tmp_path / "a.pth", model.config)
    torch.save({"state_dict": weights, "meta": {"config": "[[3.9, 1.6, 1.5], [1.8, 0.7, 1.7]]"}}, tmp_path / "a.pth")
    torch.testing.assert_close(lidar.load(tmp_path / "a.pth", model.config).state_dict(), weights)
