"""Scripts that train, score, plot and time the problems in ``models``."""
