"""Serve one dataset, an epoch at a time. `_schedule.py` holds an epoch's plan, and `_state.py` the saved position."""
