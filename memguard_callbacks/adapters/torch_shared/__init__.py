"""What the adapters of all torch trainers share. `runner` hands their steps to an engine."""
