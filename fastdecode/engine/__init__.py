"""Continuous batching: `Scheduler`, `Engine` and `AsyncEngine`."""
