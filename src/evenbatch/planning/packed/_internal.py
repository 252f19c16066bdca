"""What the planner needs of this layout."""

from evenbatch.planning.packed._by_bucket import PackedByBucket
from evenbatch.planning.packed._layout import PackedLayout
