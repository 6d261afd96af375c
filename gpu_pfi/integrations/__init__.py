"""Entry points shaped for other libraries. Each module imports its own library."""
