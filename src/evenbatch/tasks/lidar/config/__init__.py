"""mmdet3d's configs, read and checked into frozen values."""
