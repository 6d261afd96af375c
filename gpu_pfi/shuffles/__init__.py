"""Which row gives each row its value."""
