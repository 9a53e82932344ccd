"""The faults that interpreting a kernel finds."""


class KernelError(AssertionError):
    """A kernel has a race, a barrier that threads miss, or a bad access to memory.

    The message names the array, the index, the threads and the lines of source.

    >>> @phi.ForRange
    ... def last_wins(i, out):
    ...     out[0] = i
    >>> try:
    ...     phi.testing.check(last_wins, 2, np.zeros(1))
    ... except phi.testing.KernelError as error:
    ...     print(str(error).splitlines()[1])
    i = 0 writes out[0]
    """

    __module__ = "numba_phi.testing"


class Race(KernelError):
    """Nothing orders two accesses to the same memory, and one of them changes it."""


class OutOfBounds(KernelError, IndexError):
    """An index lies outside its array."""
