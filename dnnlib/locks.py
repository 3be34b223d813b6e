"""Advisory file locks, which the operating system releases when their process ends."""

import sys


def try_lock(descriptor: int, *, shared: bool = False, wait: bool = False) -> bool | None:
    """Return True if the lock was acquired, False if it is held elsewhere, and None if locks are unsupported."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True
