"""What the rest of the task needs of this package."""

from evenbatch.tasks.lidar.config._architecture import Architecture, Encoder
from evenbatch.tasks.lidar.config._augmentation import Augmentation, Pasting, augmentation_of, refusal
from evenbatch.tasks.lidar.config._config import (
    Config,
    Sensor,
    check_same_classes,
    check_same_model,
    read_config,
    stored_config,
    stored_text,
)
from evenbatch.tasks.lidar.config._documents import read_document
from evenbatch.tasks.lidar.config._editing import LabelledClass, with_classes, with_grid
from evenbatch.tasks.lidar.config._heads import Anchors, Centres, Selection
from evenbatch.tasks.lidar.config._mmengine import import_mmengine
from evenbatch.tasks.lidar.config._norm import Norm
from evenbatch.tasks.lidar.config._objective import Matcher, Objective
from evenbatch.tasks.lidar.config._pipeline import dataset_of
from evenbatch.tasks.lidar.config._ranges import check_filter
from evenbatch.tasks.lidar.config._reading import AGE, Reading
from evenbatch.tasks.lidar.config._section import Section, kind_of
from evenbatch.tasks.lidar.config._units import Units
