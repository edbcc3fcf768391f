"""The learned model (12): the nominal dynamics plus a Gaussian process for g."""
