"""The default, signal-preserving method: an adaptive needlet ILC and a per-pixel network.

The network predicts the ILC's residual from signal-free maps, so the response to the target stays
close to 1.
"""
