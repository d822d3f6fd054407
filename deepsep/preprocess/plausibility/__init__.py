"""Physical plausibility checks of input values, with one module per kind of input.

Each check raises `InputError` with the measured value, the expected range and the fix.
"""
