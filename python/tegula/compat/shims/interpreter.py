"""`triton.runtime.interpreter`."""


class InterpretedFunction:
    """For `isinstance`, which always says no: the interpreter here is a target, not a kind of function."""
