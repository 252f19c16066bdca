"""The networks of PointPillars and CenterPoint, their boxes, and the loss."""
