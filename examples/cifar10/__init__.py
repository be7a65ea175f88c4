"""The experiments of the Structured DropConnect paper. See docs/paper.md."""


class ExampleError(Exception):
    """A fault in the data, the options or the results folder, shown to the user without a traceback."""
