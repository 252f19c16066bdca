"""The PointPillars network, its anchors and its loss."""
