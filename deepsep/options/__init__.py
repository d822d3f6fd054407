"""Every option and preset, each declared once as a pydantic field.

A field gives the Python keyword (`keywords`), the command-line flag (`deepsep.cli.parameters`),
the TOML key (`training`) and a row of the manual (`documentation`). This package imports no NumPy.
"""
