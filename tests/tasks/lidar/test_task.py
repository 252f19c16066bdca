from pathlib import Path

import numpy as np
import pillars
import pytest
import torch

from evenbatch.tasks import lidar
from evenbatch.training import Settings, evaluate, fit

from support import launch, synthetic_lidar

RUN = Path(__file__).parents[2] / "fixtures/pillars-1"


@pytest.fixture
def frames(tmp_path):
    return lidar.read_frames(synthetic_lidar.folder(tmp_path / "kitti"))


def test_two_ranks_train_and_the_run_scores_as_its_exported_file_and_its_result_files_do(tmp_path):
    root = synthetic_lidar.folder(tmp_path / "kitti", 15)
    (first, *others), second = launch.on_ranks(2, synthetic_lidar.train, root, tmp_path / "run", RUN)
    assert [*others, *second] == [first] * 3
    assert first["written"] == sum(path.read_text().count("\n") for path in root.glob("plain/*")) >= 45
    assert first["ap40"]["Car"]["bev"]["hard"] > 85
    lidar.write_results(lidar.read_frames(root), lidar.load(tmp_path / "run"), tmp_path / "results")
    assert lidar.score_results(root, tmp_path / "results")["ap40"]["Car"] == first["ap40"]["Car"]

    alone = lidar.load(RUN, to_train=True)
    settings = Settings(budget=3000, max_samples=2, accumulate=2, steps=4, lr=1e-4, device="cpu")
    fit(lidar.PillarTask(lidar.read_frames(root), alone, augment=False), settings)
    torch.testing.assert_close(lidar.load(tmp_path / "run").state_dict(), alone.state_dict(), rtol=0, atol=2e-5)


def test_a_resumed_run_with_augmentation_ends_as_an_unbroken_one(frames, tmp_path):
    def run(out, stop=None):
        task = lidar.PillarTask(frames, synthetic_lidar.model())
        calls, loss = iter(range(99)), task.loss
        task.loss = lambda batch: loss(batch) if next(calls) != stop else 1 / 0
        fit(task, Settings(out=tmp_path / out, budget=800, steps=7, lr=0.01, save_every=1))
        return lidar.load(tmp_path / out).state_dict()

    with pytest.raises(ZeroDivisionError):
        run("broken", stop=3)
    with pytest.raises(ValueError, match="has not finished"):
        lidar.load(tmp_path / "broken")
    torch.testing.assert_close(run("broken"), run("whole"), rtol=0, atol=0)


@pytest.mark.usefixtures("device")
def test_sizes_are_pillars_and_empty_scans_and_labels_train(frames, caplog):
    frames[0].velodyne.write_bytes(b"")
    frames[1].label_2.write_text("Tram 0 0 0 0 0 9 9 1 1 1 0 0 9 0\n")
    np.concatenate([synthetic_lidar.scan(2)[0], np.full((3, 4), np.nan, "f")]).tofile(frames[2].velodyne)
    task = lidar.PillarTask(frames, model := synthetic_lidar.model(), camera_view=False)
    assert task.sizes.tolist() == [lidar.detect(frame.velodyne, model).pillars for frame in frames]
    assert "Dropped 3 points that are not finite, from 1 scans" in caplog.text
    assert np.isfinite(fit(task, Settings(max_samples=1)).loss)


def test_the_loss_is_focal_box_and_direction(frames):
    task = lidar.PillarTask(frames, model := synthetic_lidar.model(), augment=False)
    batch = task.batch([0], None)
    (head,), (targets,) = model._heads(batch[0]), batch[1]
    wanted = torch.zeros_like(head.logits)
    wanted[targets.positive, targets.classes] = 1
    right = torch.where(wanted > 0, head.logits.sigmoid(), 1 - head.logits.sigmoid())
    focal = -(0.75 - 0.5 * wanted) * (1 - right) ** 2 * right.log()
    codes, directions = head.at(targets.positive)
    errors = torch.cat([codes[:, :6] - targets.codes[:, :6], (codes - targets.codes)[:, 6:].sin()], 1).abs()
    box = torch.where(errors < 1 / 9, 4.5 * errors**2, errors - 1 / 18).sum()
    direction = -directions.log_softmax(1).gather(1, targets.directions[:, None]).sum()
    total = focal.sum() - focal[targets.ignored].sum() + 2 * box + 0.2 * direction
    torch.testing.assert_close(task.loss(batch), (total, len(targets.positive)), rtol=1e-5, atol=0)


def test_a_training_step_that_is_not_supported_must_be_left_out_by_name(frames):
    steps = [
        {"type": "ObjectSample", "db_sampler": {"sample_groups": {"Car": 9}}},
        {"type": "ObjectNoise"},
        {"type": "RandomFlip3D", "flip_ratio_bev_horizontal": 1},
    ]
    model = lidar.load(None, lidar.read_config(synthetic_lidar.document() | {"train_pipeline": steps}))
    with pytest.raises(ValueError, match="--without ObjectNoise"):
        lidar.PillarTask(frames, model)
    task = lidar.PillarTask(frames, model, without=["ObjectSample", "ObjectNoise"])
    plain, flipped = (task.batch([0], rng)[0].points for rng in (None, np.random.default_rng(0)))
    assert torch.equal(flipped, plain * torch.tensor([1, -1, 1, 1]))


@pytest.mark.parametrize(
    ("part", "text", "words"),
    [
        ("label_2", "Car 0 0 0 0 0 9 9 1 1 1 0 0 -9 0", "--whole-scans"),
        ("label_2", "Car 0 0 0 0 0 9 9 0 1 1 0 0 9 0", "no height"),
        ("calib", synthetic_lidar.CALIB.replace("P2", "P3"), "P2 has 0 values"),
        ("calib", synthetic_lidar.CALIB.replace("700", "0"), "line 1: P2 has no inverse"),
        ("velodyne", None, "missing"),
    ],
)
def test_a_bad_frame_is_named_before_training(frames, part, text, words):
    getattr(frames[1], part).write_text(text) if text else getattr(frames[1], part).unlink()
    with pytest.raises(ValueError, match=f"000001.*{words}"):
        lidar.PillarTask(lidar.read_frames(frames[0].folder), synthetic_lidar.model())


def test_settings_that_the_flags_replace_are_named_once(frames, caplog):
    loader = {"batch_size": 6, "dataset": {"type": "RepeatDataset", "times": 2, "dataset": {"ann_file": "a.pkl"}}}
    others = {"optim_wrapper": {"optimizer": {"lr": 1}}, "resume": False, "lr": 1, "train_dataloader": loader}
    caplog.set_level("INFO", "evenbatch")
    lidar.PillarTask(frames, lidar.load(None, lidar.read_config(synthetic_lidar.document() | others)))
    assert [text.split(": ")[1] for text in caplog.messages if "flags" in text] == [
        "optim_wrapper, train_dataloader (batch_size, times, RepeatDataset, ann_file)."
    ]


def test_fine_tuning_keeps_batch_norm_so_a_batchs_loss_is_that_of_its_scans_alone(frames):
    task = lidar.PillarTask(frames, model := lidar.load(RUN, to_train=True))
    fit(task, Settings(max_samples=2, steps=3, lr=1e-12))
    torch.testing.assert_close(model.state_dict(), lidar.load(RUN).state_dict(), rtol=0, atol=1e-9)
    model.train()
    alone = sum(task.loss(task.batch([index], None))[0] for index in (0, 1))
    torch.testing.assert_close(task.loss(task.batch([0, 1], None))[0], alone)


@pytest.mark.parametrize(("units", "freeze_norm"), [({}, False), ({"intensity_scale": 0}, None)])
def test_batch_norm_adapts_on_request_or_to_other_intensities(frames, units, freeze_norm):
    task = lidar.PillarTask(frames, model := lidar.load(RUN, to_train=True, **units), freeze_norm=freeze_norm)
    fit(task, Settings(max_samples=2, steps=1, lr=1e-12))
    before = lidar.load(RUN).state_dict()
    assert not any(torch.equal(mean, before[name]) for name, mean in model.state_dict().items() if "_mean" in name)


def test_the_narrow_model_scores_the_same_after_steps_that_change_no_weight(data):
    frames, model = lidar.read_frames(data / "kitti"), synthetic_lidar.narrow(data, to_train=True)
    wanted = evaluate(validation := lidar.DetectionTask(frames, model, pictures=False), 48_000)
    fit(lidar.PillarTask(frames, model), Settings(budget=48_000, max_samples=1, steps=3, lr=1e-12))
    assert evaluate(validation, 48_000) == wanted
    assert wanted["ap40"]["Car"]["3d"] == pytest.approx(80.3, abs=0.05)


def test_a_run_knows_its_weights_labels_and_scans_by_their_content(tmp_path):
    root, weights = synthetic_lidar.custom_folder(tmp_path / "yard", 2), lidar.load(RUN).state_dict()
    for name, change in (("x", 0), ("y", 1)):
        (tmp_path / name).mkdir()
        torch.save(
            weights | {"bbox_head.conv_cls.bias": weights["bbox_head.conv_cls.bias"] + change},
            tmp_path / name / "a.pth",
        )

    def train(start="x", **options):
        model = lidar.load(tmp_path / start / "a.pth", lidar.load(RUN).config, to_train=True)
        fit(
            lidar.PillarTask(lidar.read_frames(root), model, **options),
            Settings(out=tmp_path / "run", max_samples=2, steps=1),
        )

    train()
    for options in ({"start": "y"}, {"augment": False}, {"without": ["PointShuffle"]}, {"freeze_norm": False}):
        with pytest.raises(ValueError, match="new folder"):
            train(**options)
    label, scan = root / "labels/000000.txt", root / "points/000000.bin"
    lifted = np.fromfile(scan, "f").reshape(-1, 4) + np.float32([0, 0, 0.01, 0])
    for path, changed in ((label, label.read_bytes().replace(b" -1.7 ", b" -1.6 ")), (scan, lifted.tobytes())):
        before = path.read_bytes()
        path.write_bytes(changed)
        with pytest.raises(ValueError, match="new folder"):
            train()
        path.write_bytes(before)
    train()


def test_a_scan_with_too_many_pillars_loses_them_evenly_with_no_augmentation_too(frames):
    task = lidar.PillarTask(frames, synthetic_lidar.model(data_preprocessor__voxel_layer__max_voxels=60), augment=False)
    points = task.batch([0], np.random.default_rng(0))[0].points
    assert (points[:, 2] > -1.6).float().mean() > 0.5  # in the file, the cars come after the road


def test_a_step_of_the_usual_augmentation_can_be_left_out(frames):
    task = lidar.PillarTask(frames, synthetic_lidar.model(), without=["RandomFlip3D", "GlobalRotScaleTrans"])
    for seed in range(4):
        torch.testing.assert_close(task.batch([0], np.random.default_rng(seed))[1], task.batch([0], None)[1])


def test_the_narrow_model_learns_the_cars_of_a_real_frame_from_scratch(data):
    frames = lidar.read_frames(data / "kitti", ["8"])
    model = lidar.load(None, data / "pointpillars/narrow.json", to_train=True, point_range=[0, -10.24, 38.4, 10.24])
    # With fewer steps the boxes have not converged, and a build's rounding decides the result.
    fit(lidar.PillarTask(frames, model, augment=False), Settings(max_samples=1, steps=80, lr=1e-2))
    overlaps, others = pillars.found_cars(frames, model)
    assert (len(overlaps), others) == (6, 0)
    assert overlaps.min() > 0.8
