"""From the rows' changes in loss to confidence intervals."""
