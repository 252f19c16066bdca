"""Serve iterables, whose sizes are not known beforehand.

`_reader.py` reads ahead, `_selection.py` chooses a window's samples, `_planner.py` plans them in step with the other
ranks, and `_stream.py` keeps the position. For `Shards`, `_parts.py` deals them and `_lanes.py` reads them.
"""
