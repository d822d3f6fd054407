"""The lowest layer: exceptions, the pydantic base class, workers, threads and resource limits.

This package imports no NumPy, and nothing from the other packages.
"""
