"""KITTI's folders, cameras, result files and average precision."""
