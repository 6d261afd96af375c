"""The release's number, where every stage and the build can read it."""

__version__ = "0.1.0"
