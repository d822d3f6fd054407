"""The Chebyshev graph filter as a tiled, vectorized CPU kernel, compiled by Numba."""
