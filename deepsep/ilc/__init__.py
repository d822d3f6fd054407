"""Internal linear combination (ILC): the weight solver, needlets, and both ILC methods."""
