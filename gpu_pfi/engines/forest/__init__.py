"""Tree ensembles, answered from each row's bins without predicting again."""
