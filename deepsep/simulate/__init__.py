"""The offline sky simulator: one module per component, and a model of the instrument.

`components` lists the foregrounds, and `simulator` draws them and observes their sum.
"""
