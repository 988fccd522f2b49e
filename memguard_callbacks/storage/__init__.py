"""Checkpoint saves that survive a full disk or a kill."""
