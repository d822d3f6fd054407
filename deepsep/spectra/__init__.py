"""Pseudo-C_l power spectrum estimation for masked HEALPix maps and flat-sky images.

The stages are, in order: `weighted_maps` (pixel values and weights), `input_checks`, `config`
(bins), `estimator` (mode decoupling), `galactic_cut`, `covariance` and `correction` (a model's
bias). `bandpowers` runs them. `bases` defines the notation, and abstracts over sphere and plane.
"""
