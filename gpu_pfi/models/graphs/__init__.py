"""A torch module as a flat form, from the operators that one call of it runs."""
