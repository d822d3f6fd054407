"""The exceptions for invalid input. The command line reports them with exit status 2."""


class InputError(ValueError):
    """Invalid input. The message names the parameter or file, the cause and the fix."""


class InsufficientSkyError(InputError):
    """A map's weights leave too little sky for the requested power spectrum."""
