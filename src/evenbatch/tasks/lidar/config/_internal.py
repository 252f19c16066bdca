"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.config._architecture import Anchors, Architecture, Encoder, Norm
from evenbatch.tasks.lidar.config._config import (
    Config,
    Matcher,
    Objective,
    check_same_model,
    read_config,
    stored_config,
)
from evenbatch.tasks.lidar.config._documents import read_document
from evenbatch.tasks.lidar.config._pipeline import Augmentation, Reading, augmentation_of, dataset_of, refusal
from evenbatch.tasks.lidar.config._section import Section, kind_of
