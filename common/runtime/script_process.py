"""Call a script's `run` in a new process, which loads no other code of this repo or of the caller.

A run's fingerprint covers every module in its process, and a script may patch any of them. So two
scripts that shared a process would invalidate each other's runs and change each other's results.
This module imports none of the repo's modules but `common.errors`, which every run loads anyway.
"""

import importlib.util
import io
import multiprocessing
import os
import sys
import threading
from contextlib import redirect_stdout, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, cast

from common.errors import InputError, command

PRELOADED_MODULES = ["numpy", "torch", "torch._dynamo"]  # slow to import; none initializes CUDA
SCRIPT_MODULE_NAME = "__script__"  # like __main__, it shadows no module that the script imports


class ScriptResult(NamedTuple):
    run_directory: Path
    module_names: set[str]  # of all modules that the process imported


class ForwardedStderr:
    """Sends text to the parent process, whose sys.stderr the fork server may not share."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def write(self, text: str) -> int:
        self.connection.send(text)
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(sys.__stderr__, name)


def _import_script(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # as `python script.py` does
    spec = importlib.util.spec_from_file_location(SCRIPT_MODULE_NAME, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[SCRIPT_MODULE_NAME] = module
    spec.loader.exec_module(module)
    return module


def _exit_with_parent() -> None:
    """Stop this process if the parent is killed, so that no orphan keeps a run's lock."""
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)


def _run_child(
    path: Path, argv: list[str], environment: dict[str, str], connection: Connection
) -> None:
    """Send stderr's text, and then a ScriptResult or the SystemExit that reports an error."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.clear()  # the fork server has the environment from the time that it started
    os.environ.update(environment)
    sys.argv = [str(path), *argv]
    sys.stderr = ForwardedStderr(connection)

    def call_run() -> None:
        module = _import_script(path)
        if not hasattr(module, "run"):
            raise InputError(f"{path} is not a method: it must define run(argv)")
        run_directory = module.run(argv)
        if not isinstance(run_directory, Path):
            raise InputError(f"{path}: run(argv) must return the result of train() or adapt()")
        connection.send(ScriptResult(run_directory, set(sys.modules)))

    try:
        with redirect_stdout(io.StringIO()):
            command(call_run)()
    except SystemExit as error:
        if error.code:
            connection.send(error)


def _start_without_main_module(process: BaseProcess) -> None:
    """Start `process`, and prevent multiprocessing from importing this __main__ in it."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main_module


def run_script(path: Path, argv: list[str]) -> ScriptResult:
    """Call `run(argv)` of the script at `path`, and discard its standard output.

    The process gets this one's working directory, environment and sys.path. If the script exits
    with an error, the same SystemExit is raised here.
    """
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
        process_class: type[BaseProcess] = multiprocessing.get_context("forkserver").Process
    else:
        process_class = multiprocessing.get_context("spawn").Process
    receiver, sender = multiprocessing.Pipe(duplex=False)
    arguments = (path.resolve(), argv, dict(os.environ), sender)
    process = process_class(target=_run_child, args=arguments)
    with sender:
        _start_without_main_module(process)
    outcome = None
    try:
        with receiver, suppress(EOFError):
            while True:
                message = receiver.recv()
                if isinstance(message, str):
                    print(message, end="", file=sys.stderr, flush=True)
                else:
                    outcome = message
    except BaseException:
        process.terminate()
        raise
    finally:
        process.join()
    if outcome is None:
        raise InputError(f"{path} did not finish: its process exited with code {process.exitcode}")
    if isinstance(outcome, SystemExit):
        raise outcome
    return outcome
