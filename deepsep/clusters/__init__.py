"""Photometry of catalogued galaxy clusters on a Compton-y map: profiles, integrated Y and stacks.

`rings` reduces the map to sums in annuli, from which `estimators` computes each quantity.
`photometry` applies them to the clusters and to `blank_fields`, and `table` builds the result.
"""
