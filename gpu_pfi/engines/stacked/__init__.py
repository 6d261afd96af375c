"""Any model, called on shuffled rows."""
