"""Saving a fit before it is ended, and resuming it as if it had not been. Start at `rescue.py`."""
