"""Find the budget that memory holds. Start reading at `_find.py`."""
