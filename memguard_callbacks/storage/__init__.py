"""Checkpoint saves that survive a full disk or a kill.

An adapter describes each save as a `methods.Save`, and hands it to its run's `run_saves.RunSaves`;
`guarded_save` does so outside a run. The `writer` picks the safest of the `methods` that has room.
Most of those fill a hidden `workspace`, which `staging` commits, or after a kill `crash_recovery`.
`forecast` tells beforehand when the disk will fill.
"""
