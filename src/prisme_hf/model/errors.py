"""The model's refusals. They stand in for `PrismeError`, which is outside this folder."""


class UnsupportedError(ValueError):
    """A setting, a backbone or a call that the model does not take; the message says why."""
