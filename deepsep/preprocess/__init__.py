"""Conversion of input maps to `SkyMaps`: units, solar dipole, beams, masks and reprojection.

`pipeline` runs the stages in order. `header_checks` validates metadata before any pixel is read,
and `plausibility` validates the pixel values.
"""
