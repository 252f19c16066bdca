"""KITTI's cameras, label and result files, and average precision."""
