"""Linear models, whose margin moves by `weight * (donor's value - own value)`."""
