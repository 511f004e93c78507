"""Keeps two processes from writing to one folder."""

import fcntl


def try_lock(handle: int) -> bool:
    """False if another process holds it. Some cluster file systems have no locks, and there all succeed."""
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
