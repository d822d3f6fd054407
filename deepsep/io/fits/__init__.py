"""FITS maps: HEALPix tables (`healpix`), WCS images (`images`) and their shared conventions."""
