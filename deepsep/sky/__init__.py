"""Sky maps and their metadata: geometries, beams, bandpasses, SEDs, units and instruments."""
