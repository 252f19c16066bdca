"""What the planner needs for shared prompts."""

from evenbatch.planning.prompts._answers import Prompts, prompts_of
from evenbatch.planning.prompts._batches import batches_sharing_prompts
