"""The errors that reach users as a message, without a traceback."""


class InputError(ValueError):
    """Wrong usage, or a file that can't be read. The message names the cause and the fix."""


class MachineError(RuntimeError):
    """The machinery broke, through no fault of the script: no GPU, a refused job, a lost node."""

    def __init__(self, message: str, *, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing  # whether another attempt may succeed
