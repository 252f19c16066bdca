"""Run mmdet3d from a scan to its boxes: `mmdet3d_peer.py CONFIG WEIGHTS SCAN`, with mmdet3d's own Python.

It first makes random weights, fits their batch norm to SCAN, and saves them as WEIGHTS. Then, for each scan's path on
standard input, it prints one line of JSON, with the boxes and the CPU times that they took on one thread: as mmdet3d
comes, with batch norm folded into the convolutions, and with channels last as well.
"""

import contextlib
import copy
import json
import sys
import time

import torch
from mmcv.cnn import fuse_conv_bn
from mmdet3d.registry import MODELS
from mmdet3d.structures import get_box_type
from mmengine import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.registry import init_default_scope


def tuples(part):
    """JSON has only lists, and mmdet3d wants tuples for these two."""
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        if key in ("max_voxels", "img_scale") and isinstance(value, list):
            part[key] = tuple(value)
        elif isinstance(value, dict | list):
            tuples(value)


def found_in(path, model):
    start = time.process_time()
    kind, mode = get_box_type("LiDAR")
    sample = pipeline({"lidar_points": {"lidar_path": path}, "timestamp": 1, "box_type_3d": kind, "box_mode_3d": mode})
    return model.test_step(pseudo_collate([sample]))[0].pred_instances_3d, time.process_time() - start


init_default_scope("mmdet3d")
torch.set_num_threads(1)
torch.set_grad_enabled(False)
torch.manual_seed(0)
config = Config.fromfile(sys.argv[1])
tuples(config.model)
tuples(config.test_dataloader)
with contextlib.redirect_stdout(sys.stderr):
    model, pipeline = MODELS.build(config.model), Compose(config.test_dataloader.dataset.pipeline)
for name, module in model.named_modules():
    if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
        module.momentum = 1
        module.weight.uniform_(0.5, 1.5)
        module.bias.normal_(std=0.2)
    elif name.endswith(("conv_cls", "conv_reg", "heatmap.1", "dim.1")):  # so that scores and sizes are usual ones
        module.weight *= 0.2
found_in(sys.argv[3], model)
torch.save({"state_dict": model.eval().state_dict()}, sys.argv[2])
fused = fuse_conv_bn(copy.deepcopy(model))
models = model, fused, copy.deepcopy(fused).to(memory_format=torch.channels_last)

for line in sys.stdin:
    (found, *_), seconds = zip(*(found_in(line.strip(), model) for model in models), strict=True)
    boxes = found.bboxes_3d.tensor.tolist()
    labels, scores = [config.class_names[label] for label in found.labels_3d], found.scores_3d.tolist()
    print(json.dumps({"labels": labels, "scores": scores, "boxes": boxes, "seconds": seconds}), flush=True)
