"""Joins an engine to metrics: tiles of predictions become scores, within the memory limit."""
