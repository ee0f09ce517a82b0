"""Small training runs that try the papers' claims and the ways to save memory."""
