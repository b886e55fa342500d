"""Connected workers, and other processes, for the tests of the installed package."""

import faulthandler
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
import weft


@pytest.fixture(autouse=True)
def _no_hang():
    """A deadlock with the GIL would stop any watchdog that is written in Python."""
    faulthandler.dump_traceback_later(180, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(params=["shm", "tcp"])
def lane(request):
    return request.param


@pytest.fixture
def connect():
    """Makes two contexts with a worker each. `peer` leads from `here` to `there`, and `back` the other way."""
    workers = []

    def make(**settings):
        here, there = weft.Worker(weft.Context(**settings)), weft.Worker(weft.Context(**settings))
        workers.extend([here, there])
        listener = there.listen()
        peer = here.connect(listener.address).wait()

        def expose(memory):
            region = there.context.register(memory)
            return region, here.context.import_key(region.key)

        back = listener.accept().wait()
        return SimpleNamespace(here=here, there=there, listener=listener, peer=peer, back=back, expose=expose)

    yield make
    for worker in workers:
        worker.close()


@pytest.fixture
def pair(connect):
    return connect()


@pytest.fixture
def spawn():
    """Starts Python on a file or on a program's text, with pipes. What still runs after the test is killed."""
    processes = []

    def start(program, *arguments, **environment):
        source = ["-c", textwrap.dedent(program)] if isinstance(program, str) else [program]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-u", *source, *arguments]
        processes.append(subprocess.Popen(command, text=True, env=os.environ | environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run(spawn):
    """Runs such a program to its end, which must be a silent success, and gives what it printed."""

    def to_end(*arguments, **environment):
        process = spawn(*arguments, **environment)
        output, errors = process.communicate(timeout=150)
        assert (process.returncode, errors) == (0, "")
        return output

    return to_end
