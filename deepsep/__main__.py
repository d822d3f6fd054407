"""The entry point of `python -m deepsep`."""

from deepsep.cli import main

main()
