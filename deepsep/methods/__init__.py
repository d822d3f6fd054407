"""Learned separation methods, one package each, and the model format that they share.

Code outside this package reaches a method through `registry` or through a loaded `model.Model`.
"""
