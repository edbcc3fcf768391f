"""`python -m` without the wait for imports: a command is a new process, forked from one that holds the libraries."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

PATH = list(sys.path)  # before any test has added a user's folder
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["lgoc.config", "lgoc.simulation", "numba.np.arraymath", "sympy"])


def launch(module, *arguments, check=True, cwd="."):
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdout", "stderr")]
        child = FORKS.Process(target=_main, args=(module, arguments, cwd, PATH, streams))
        child.start()
        child.join()
        done = CompletedProcess(arguments, child.exitcode, *(stream.read_text() for stream in streams))
    assert not check or done.returncode == 0, done.stderr
    return done


def _main(module, arguments, cwd, path, streams):
    for number, stream in enumerate(streams, 1):
        os.dup2(os.open(stream, os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd)
    sys.path[:], sys.argv[1:] = [os.getcwd(), *path], arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
