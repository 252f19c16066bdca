"""Folders of scans and labels: KITTI's layout, mmdet3d's custom one, and scans alone."""
