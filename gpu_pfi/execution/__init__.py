"""Joins an engine to scorers: tiles of predictions become scores, within the memory limit."""
