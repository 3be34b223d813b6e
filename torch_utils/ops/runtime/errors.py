"""The error that makes an op fall back from its kernel."""


class KernelError(RuntimeError):
    """A kernel cannot be built or launched, or failed its self-check."""
