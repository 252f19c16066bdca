"""Serve several datasets by weight. `_mixer.py` draws and plans a window, and `_schedule.py` joins the windows."""
