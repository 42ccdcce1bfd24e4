"""The implementations: one file for each `implementation=`, behind the table in `table.py`."""
