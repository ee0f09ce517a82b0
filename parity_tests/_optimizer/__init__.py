"""`compare`: two optimizers on one problem."""
