"""Run mmdet3d from a scan to its boxes: `mmdet3d_peer.py CONFIG WEIGHTS THREADS`, with mmdet3d's own Python.

For each scan's path on standard input, it prints one line of JSON.
"""

import json
import sys

import torch
from mmdet3d.registry import MODELS
from mmdet3d.structures import get_box_type
from mmengine import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import init_default_scope

init_default_scope("mmdet3d")
torch.set_num_threads(int(sys.argv[3]))
config = Config.fromfile(sys.argv[1])
layer, views = config.model.data_preprocessor.voxel_layer, config.test_dataloader.dataset.pipeline[1]
layer.max_voxels, views.img_scale = tuple(layer.max_voxels), tuple(views.img_scale)  # JSON has only lists
model = MODELS.build(config.model).eval()
model.load_state_dict(torch.load(sys.argv[2]))
pipeline = Compose(config.test_dataloader.dataset.pipeline)
kind, mode = get_box_type("LiDAR")

for line in sys.stdin:
    sample = pipeline({"lidar_points": {"lidar_path": line.strip()}, "box_type_3d": kind, "box_mode_3d": mode})
    with torch.no_grad():
        found = model.test_step(pseudo_collate([sample]))[0].pred_instances_3d
    print(json.dumps({"boxes": found.bboxes_3d.tensor.tolist()}), flush=True)
