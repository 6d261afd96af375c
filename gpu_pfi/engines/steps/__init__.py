"""A pipeline's steps, run apart from its last estimator."""
