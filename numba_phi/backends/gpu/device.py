"""`Device`: one GPU, with the memory that we keep on it."""

import atexit
import contextlib
import queue
import threading
import time

from .driver import DriverError, PrimaryContext, is_capturing
from .graphs import Graphs
from .pool import Pool
from .uploads import Uploader

_SWEEP_SECONDS = 1  # how soon what a destroyed graph has held is dropped


class Device(PrimaryContext):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self.graphs = Graphs(self)
        self.pool = Pool(self, self.graphs)
        self._uploader = Uploader(self, self.pool, self.graphs)
        keeper = threading.Thread(target=self._do_jobs, name="numba_phi_keeper", daemon=True)
        keeper.start()
        atexit.register(keeper.join)  # so that it is out of the driver before that shuts down
        atexit.register(self._jobs.put, None)  # which runs first

    def _do_jobs(self) -> None:
        next_sweep = 0.0
        while True:
            # The next launch reports the driver's errors.
            with contextlib.suppress(queue.Empty, DriverError, MemoryError):
                if not (job := self._jobs.get(timeout=_SWEEP_SECONDS if self.graphs else None)):
                    return
                job()
            job = None
            if time.monotonic() >= next_sweep:
                self.graphs.sweep()
                next_sweep = time.monotonic() + _SWEEP_SECONDS

    def keep_for_graph(self, stream: int, owner: object) -> None:
        """If the stream is in a capture, hold a reference for as long as that graph can run."""
        if is_capturing(stream):
            self.graphs.current(stream).keep(owner)

    def upload(self, address: int, source: int, size: int, stream: int) -> None:
        """Queue a copy from host memory, which is free to change once this returns."""
        upload = self._uploader.upload_in_graph if is_capturing(stream) else self._uploader.upload
        upload(address, source, size, stream)
