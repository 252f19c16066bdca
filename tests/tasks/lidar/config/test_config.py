import json

import pytest
import yaml

from evenbatch.tasks import lidar

from support import synthetic_lidar

LOAD = {"type": "LoadPointsFromFile", "coord_type": "LIDAR", "load_dim": 4, "use_dim": 4}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_python_json_and_yaml_read_alike_through_their_bases(tmp_path, encoding):
    texts = {
        "base/model.json": json.dumps(synthetic_lidar.document(), indent=1),
        "base/more.yaml": yaml.safe_dump({"_base_": "model.json", "model": {"test_cfg": {"max_num": 7}}}),
        "mine/last.PY": "_base_ = ['../base/more.yaml']  # é\nmodel = dict(voxel_encoder=dict(legacy=1 > 2))\n",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    found = lidar.read_config(tmp_path / "mine/last.PY")
    wanted = synthetic_lidar.document(test_cfg__max_num=7, voxel_encoder__legacy=False)
    assert json.loads(found._stored) == json.loads(lidar.read_config(wanted)._stored)
    assert (found._selection.most_boxes, found._architecture.encoder.legacy) == (7, False)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.py", "_base_ = 'a.py'", "loop"),
        ("a.py", "x = 1\nmodel = (", "line 2: this is not valid Python"),
        ("a.py", "_base_ = 'absent.py'", "absent.py"),
        ("a.py", "model = undefined", "NameError"),
        ("a.py", "_base_ = ['mmdet3d::x.py']", "another package"),
        ("a.py", "with read_base():\n  from .a import *", "loop"),
        ("a.py", "with read_base():\n  from not_there.a import *", "line 2: .*from .not_there.a import"),
        ("a.json", '{\n"model": }', "line 2: this is not valid JSON"),
        ("a.json", "[]", "not a mapping"),
        ("a.json", "{}", "no model"),
        ("a.yaml", "model: !!python/object/apply:os.mkdir [ran]", "not plain, valid YAML"),
        ("a.yaml", "a: &a [*a, *a]", "fewer aliases"),
        ("a.txt", "", "ends in .py"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, monkeypatch, name, text, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"(?s){name}.*{words}"):
        lidar.read_config(name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("type", "PartA2"),
        ("roi_head", {}),
        ("voxel_encoder__type", "HardSimpleVFE"),
        ("neck__type", "mmdet.FPN"),
        ("bbox_head__type", "CenterHead"),
        ("backbone__dilations", [1, 2]),
        ("backbone__layer_nums", [10**9, 1]),
        ("backbone__norm_cfg", {"type": "GN"}),
        ("neck__upsample_strides", [1, 4]),
        ("data_preprocessor__voxel_type", "dynamic"),
        ("data_preprocessor__voxel_layer__voxel_size", [0.5, 0.5, 1]),
        ("data_preprocessor__voxel_layer__voxel_size", [0.001, 0.001, 4]),
        ("middle_encoder__output_shape", [40, 48]),
        ("bbox_head__use_direction_classifier", False),
        ("bbox_head__anchor_generator__custom_values", [0, 0]),
        ("bbox_head__loss_cls__type", "mmdet.CrossEntropyLoss"),
        ("test_cfg__nms_thr", "high"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(path, value):
    with pytest.raises(ValueError, match=f"model.{path.replace('__', '.')}"):
        lidar.read_config(synthetic_lidar.document(**{path: value}))


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"test_pipeline": [LOAD, {"type": "PointSample"}]}, "PointSample"),
        ({"test_pipeline": [LOAD, *[{"type": "LoadPointsFromMultiSweeps"}] * 2]}, "must come once"),
        ({"test_pipeline": [{**LOAD, "use_dim": 3}]}, "use_dim"),
        ({"test_pipeline": [{"type": "MultiScaleFlipAug3D", "flip": True, "transforms": []}]}, "flip"),
        ({"class_names": ["Car"]}, "same 2 names"),
        ({"metainfo": {"classes": ["Cyclist", "Car"]}}, "same 2 names"),
    ],
)
def test_so_are_pipelines_and_classes_that_do_not_fit(extra, words):
    with pytest.raises(ValueError, match=words):
        lidar.read_config(synthetic_lidar.document() | extra)


def test_a_config_with_read_base_is_read_as_its_older_form_and_imports_nothing(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "mine").mkdir()
    base = "".join(f"{name} = {value!r}\n" for name, value in synthetic_lidar.document().items())
    imports = "from mmdet3d.models.detectors.voxelnet import VoxelNet\n"
    (tmp_path / "bases/small.py").write_text(imports + base.replace("'VoxelNet'", "VoxelNet"))
    (tmp_path / "mine/a.py").write_text(
        "from mmengine.config import read_base\nwith read_base():\n    from ..bases.small import *\n"
        "model.test_cfg.update(max_num=7)\n",
        encoding="utf-8-sig",
    )
    for name, wanted in (("mine/a.py", 7), ("bases/small.py", 20)):
        older = lidar.read_config(synthetic_lidar.document(test_cfg__max_num=wanted))
        assert lidar.read_config(tmp_path / name).to_dict() == older.to_dict()


def test_a_yaml_base_calls_nothing_either(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_text('{"_base_": "b.yaml"}')
    (tmp_path / "b.yaml").write_text("model: !!python/object/apply:os.mkdir [ran]")
    with pytest.raises(ValueError, match=r"b\.yaml: this is not plain"):
        lidar.read_config("a.json")
    assert not (tmp_path / "ran").exists()


def test_the_built_in_config_is_mmdet3ds_and_has_its_names_and_shapes(data):
    ours, theirs = lidar.read_config(), lidar.read_config(data / "pointpillars/kitti.json")
    for part in ("classes", "_architecture", "_selection", "_objective"):
        assert getattr(ours, part) == getattr(theirs, part)
    shapes = {name: list(tensor.shape) for name, tensor in lidar.load(None, theirs).state_dict().items()}
    assert shapes == json.loads((data / "pointpillars/kitti.shapes.json").read_text())
