"""Scans, pillars and boxes, whichever data set they come from."""
