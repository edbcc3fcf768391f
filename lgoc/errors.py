"""The errors that lgoc raises on purpose. The command line prints them without a traceback."""


class LgocError(ValueError):
    """Bad input or a failed run; the message names the cause."""


class InfeasibleError(LgocError):
    """No input keeps the model within the bounds."""


class DivergenceError(LgocError):
    """The plant or the model left the finite numbers, and there is no way back."""
