"""SZU, the nested U-Net for Compton y of Pratt et al. (2025)."""
