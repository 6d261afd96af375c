"""Wrappers and ensembles, from the engines of their parts."""
