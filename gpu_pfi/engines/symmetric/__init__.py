"""CatBoost's symmetric trees on categories."""
