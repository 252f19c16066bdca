"""What the planner needs of this layout."""

from evenbatch.planning.padded._layout import PaddedLayout
