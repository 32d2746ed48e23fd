"""Local refinement: the process on patches, for forward problems that one kernel cannot resolve."""
