"""A model, data and donors to tiles of predictions. An engine knows no metric."""
