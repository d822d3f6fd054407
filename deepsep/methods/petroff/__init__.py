"""The spherical U-Net for the CMB of Petroff et al. (2020)."""
