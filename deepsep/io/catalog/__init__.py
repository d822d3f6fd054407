"""Cluster and point-source catalogs.

The entry point is `reader.read_catalog`. It uses `formats` to load a file as an astropy table,
`columns` to identify each column's quantity and unit, and `positions` to determine the frame.
"""
