"""The thread pool: daemon workers that are started on demand, and sleep between calls."""

import _thread
import threading
import weakref
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from ..._core.forks import run_in_child
from . import mailbox
from .scratch import WorkspaceCache


class _Thread(threading.Thread):
    """Runs tasks until one fails or it is given `stop`.

    It refers to its `Worker` only weakly, and stops when that is collected. So no thread leaks if
    Ctrl-C comes between `acquire` and the storing of its result, or during `shut_down`.

    `start` and `join` are written in Python, and Ctrl-C can leave their locks held. So the `Worker`
    calls neither itself, and waits on `outcomes` and `ended` instead.
    """

    def __init__(self, owner: "Worker") -> None:
        super().__init__(name="sfda_numba", daemon=True)
        self.tasks: SimpleQueue[Any] = SimpleQueue()
        self.outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        self.ended: SimpleQueue[None] = SimpleQueue()
        # When the owner dies, the callback queues this very reference, which `run` takes as the
        # order to stop. The callback is C code, so no signal can interrupt it.
        self.stop = weakref.ref(owner, self.tasks.put)

    def launch(self) -> None:
        """Start the thread, and put the success or failure of that in `outcomes`."""
        try:
            self.start()
        except BaseException as error:
            self.outcomes.put(error)
        else:
            self.outcomes.put(None)

    def run(self) -> None:
        try:
            while (task := self.tasks.get()) is not self.stop:
                task()
                del task
        except BaseException as error:
            self.outcomes.put(error)
        self.ended.put(None)


class Worker:
    """A pool thread. It runs Python tasks, and the kernel calls in its mailbox, one at a time."""

    def __init__(self) -> None:
        self.mailbox = mailbox.new_mailbox()
        self.workspaces: WorkspaceCache = {}
        #: Keeps the posted call's arrays alive, as the mailbox holds only their addresses.
        self.arguments: tuple[Any, ...] = ()
        # Compile `poll` on this thread, so that the interpreter can't exit while a daemon compiles.
        self._poll()
        self.thread = _Thread(self)
        _thread.start_new_thread(self.thread.launch, ())  # out of reach of Ctrl-C
        self.wait()

    def post(self, kernel: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """Put a kernel call in the mailbox, and make sure that the worker will poll for it."""
        self.arguments = arguments
        kernel(*arguments)  # returns at once; see `mailbox.hand_over`
        # The worker may be about to stop polling, so queue another polling round.
        if self.thread.tasks.empty():
            self.thread.tasks.put(self._poll)

    def submit(self, *tasks: Callable[[], Any]) -> None:
        """Queue tasks, to run after any posted call. Each `submit` must be matched by a `wait`."""
        self.mailbox[mailbox.HAS_TASKS] = True
        for task in *tasks, self._signal_done:
            self.thread.tasks.put(task)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the submitted tasks and raise their error, or `queue.Empty` on a timeout."""
        if error := self.thread.outcomes.get(timeout=timeout):
            raise error

    def _poll(self) -> None:
        mailbox.poll(self.mailbox)

    def _signal_done(self) -> None:
        self.mailbox[mailbox.HAS_TASKS] = False
        self.thread.outcomes.put(None)


idle: list[Worker] = []
run_in_child(idle.clear)


def acquire() -> Worker:
    """Take an idle worker, or start one. The caller must return it to `idle` or shut it down."""
    try:
        return idle.pop()
    except IndexError:
        return Worker()


def shut_down(workers: Sequence[Worker]) -> None:
    """Stop the workers once their tasks end. All are told first, as Ctrl-C may end the wait."""
    for worker in workers:
        worker.thread.tasks.put(worker.thread.stop)
    for worker in workers:
        worker.thread.ended.get()


def is_worker() -> bool:
    """Whether the current thread belongs to the pool."""
    return isinstance(threading.current_thread(), _Thread)
