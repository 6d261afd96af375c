"""CatBoost's trees on categories."""
