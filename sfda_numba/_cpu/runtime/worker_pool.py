"""The library's threads, which sleep between calls."""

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

    It keeps no reference to its owner, whose deletion also stops it. So no thread is left behind
    when Ctrl-C comes while a `Worker` changes hands, or comes again while workers are shut down.
    `start` and `join` are written in Python, and Ctrl-C can leave their locks broken. So the owner
    calls neither, and waits on a queue instead.
    """

    def __init__(self, owner: "Worker") -> None:
        super().__init__(name="sfda_numba", daemon=True)
        self.tasks: SimpleQueue[Any] = SimpleQueue()
        self.outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        self.ended: SimpleQueue[None] = SimpleQueue()
        # The callback gets this reference itself. It is written in C, so no signal interrupts it.
        self.stop = weakref.ref(owner, self.tasks.put)

    def launch(self) -> None:
        """Start, and give that an outcome like a task's."""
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
    """It does one thing at a time: a task in Python, or the kernel's call in its mailbox."""

    def __init__(self) -> None:
        self.mailbox = mailbox.new_mailbox()
        self.workspaces: WorkspaceCache = {}
        #: The arguments of the call on the mailbox, which only borrows their memory.
        self.arguments: tuple[Any, ...] = ()
        # Compile here. An exit mustn't find the new thread inside the compiler.
        self._serve()
        self.thread = _Thread(self)
        _thread.start_new_thread(self.thread.launch, ())  # only the main thread gets signals
        self.wait()

    def post(self, kernel: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """Have a kernel hand its call over, and see that the worker then looks at its mailbox."""
        self.arguments = arguments
        kernel(*arguments)
        # A worker that seems to linger may be about to leave, so one more spell is always queued.
        if self.thread.tasks.empty():
            self.thread.tasks.put(self._serve)

    def give(self, *tasks: Callable[[], Any]) -> None:
        """After any call that has been posted, it is to do these tasks and then end a `wait`."""
        self.mailbox[mailbox.IS_WANTED] = True
        for task in *tasks, self._report:
            self.thread.tasks.put(task)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for what was given, or raise `queue.Empty` after the timeout."""
        if error := self.thread.outcomes.get(timeout=timeout):
            raise error

    def _serve(self) -> None:
        mailbox.serve(self.mailbox)

    def _report(self) -> None:
        self.mailbox[mailbox.IS_WANTED] = False
        self.thread.outcomes.put(None)


idle: list[Worker] = []
run_in_child(idle.clear)


def acquire() -> Worker:
    """A worker of the caller's own, to be put back in `idle` or else shut down."""
    try:
        return idle.pop()
    except IndexError:
        return Worker()


def shut_down(workers: Sequence[Worker]) -> None:
    """End their threads, after any work. All are told first, as Ctrl-C may cut the wait short."""
    for worker in workers:
        worker.thread.tasks.put(worker.thread.stop)
    for worker in workers:
        worker.thread.ended.get()


def is_worker() -> bool:
    """Whether the current thread is one of the library's."""
    return isinstance(threading.current_thread(), _Thread)
