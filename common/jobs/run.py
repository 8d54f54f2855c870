"""A run: its resolved flags, its directory, and whether a stored result may stand for it."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from common.errors import format_items, sanitize_text
from common.flags import Argv, Parser
from common.runtime import run_directory
from common.runtime.device import DeviceConfig, use_deterministic_algorithms
from common.runtime.distributed import DistributedContext
from common.runtime.fingerprint import (
    CodeFingerprint,
    compute_code_fingerprint,
    find_changed_code,
    get_source_key,
)
from common.runtime.run_directory import LOCATION_FLAGS, Flags, RunRecord
from common.runtime.script_process import SCRIPT_MODULE_NAME
from common.storage import migration
from common.storage.files import lock_directory, write_json
from common.storage.format import FORMAT_VERSION

DISTRIBUTED_RESERVED_BYTES = 16 * 2**30  # one process cannot retry while the others continue


def is_command_line(script: str, setup: Callable[..., object], argv: Argv) -> bool:
    """Return whether `script` is the program of this process, so that no caller has patched it."""
    main_module = sys.modules["__main__"]
    is_interactive = hasattr(sys, "ps1") or not hasattr(main_module, "__file__")
    if argv is not None or is_interactive or Run.has_started:
        return False
    stem = Path(script).stem
    is_program = Path(sys.argv[0]).stem in (stem, f"vqa-{stem}")
    return is_program or getattr(setup, "__module__", None) == "__main__"


def find_entry_script(script: str, argv: Argv, code: CodeFingerprint) -> str:
    """Return the user's file that this process executes, which may wrap `script`, or `script`."""
    program = sys.modules.get(SCRIPT_MODULE_NAME)  # in a process of tools.compare
    if program is None and argv is None:
        program = sys.modules["__main__"]
    filename = getattr(program, "__file__", None)
    return filename if filename and get_source_key(filename) in code else script


def _to_json_values(flags: Flags) -> Flags:
    return json.loads(json.dumps(flags, default=str))


def _read_record(directory: Path) -> RunRecord | None:
    return cast(RunRecord | None, migration.read_run_record(directory))


class Run:
    """Construct it from the command line, then call `resolve_config` and `execute_run`."""

    has_started = False  # in this process; the caller of any later run may have patched something

    def __init__(
        self, script: str, parser: Parser, setup: Callable[..., object], argv: Argv
    ) -> None:
        code = compute_code_fingerprint()  # now, before a file can be edited
        entry_script = find_entry_script(script, argv, code)
        self.method = run_directory.get_method_name(entry_script)
        self.parser = parser
        self.args: Namespace = parser.parse_args(argv)
        self.is_dry_run: bool = vars(self.args).pop("dry_run")
        self.may_reuse: bool = vars(self.args).pop("reuse") or is_command_line(script, setup, argv)
        self.explicit_flags = parser.explicit_flags & vars(self.args).keys()
        self.inputs: dict[str, Any] = {
            "code": code,
            "script": get_source_key(entry_script),
            "variable VQA_PLAIN": bool(os.environ.get("VQA_PLAIN")),
            "caller": "command" if self.may_reuse else "Python",
        }
        self.format = FORMAT_VERSION
        self.is_reused = False
        Run.has_started |= not self.is_dry_run

    def _find_default_directory(self, prefix: str, suffix: str, defaults: Flags) -> Path:
        """Name the directory after the explicit flags that differ from a default."""
        explicit = {flag: getattr(self.args, flag) for flag in self.explicit_flags}
        non_default = {k: v for k, v in explicit.items() if v != self.parser.get_default(k)}
        for flags in migration.list_legacy_name_flags(non_default):
            directory = run_directory.make_run_path(prefix, flags, suffix)
            recorded = _read_record(directory)
            if recorded and recorded["format"] < FORMAT_VERSION and self.may_reuse:
                recorded_flags = self._get_recorded_flags(recorded)
                if not run_directory.find_changed_flags(recorded_flags, _to_json_values(explicit)):
                    return directory
        non_default |= {k: v for k, v in explicit.items() if v != defaults.get(k, v)}
        flags = {k: v for k, v in non_default.items() if k not in LOCATION_FLAGS}
        return run_directory.make_run_path(prefix, flags, suffix)

    def _get_recorded_flags(self, recorded: RunRecord) -> Flags:
        """Return the flags of a stored run, with the default for any that was added since."""
        parser_defaults = {flag: self.parser.get_default(flag) for flag in vars(self.args)}
        return _to_json_values(parser_defaults) | recorded["flags"]

    def resolve_config(self, prefix: str, suffix: str, defaults: Flags) -> None:
        """Choose the directory, and apply `defaults` to the flags that are not explicit.

        A run that an earlier release started keeps that release's format and defaults.
        """
        self.directory: Path = self.args.out or self._find_default_directory(
            prefix, suffix, defaults
        )
        recorded = _read_record(self.directory)
        if recorded and recorded["format"] < FORMAT_VERSION and not self.find_changes(recorded):
            self.format = recorded["format"]
            recorded_flags = recorded["flags"].keys() & migration.DEFAULTED_FLAGS
            defaults = defaults | {flag: recorded["flags"][flag] for flag in sorted(recorded_flags)}
        self.applied_defaults = {
            flag: value
            for flag, value in defaults.items()
            if flag in self.args and flag not in self.explicit_flags
        }
        vars(self.args).update(self.applied_defaults)
        self.record = RunRecord(
            format=self.format,
            method=self.method,
            flags=_to_json_values(vars(self.args)),
            explicit_flags=sorted(self.explicit_flags),
            inputs=self.inputs,
        )

    def find_changes(self, recorded: RunRecord) -> list[str]:
        """Name everything but flags that may have changed since the `recorded` run."""
        if not self.may_reuse:
            return ["anything that Python code can patch (--reuse rules that out)"]
        changes = run_directory.find_changed_inputs(recorded["inputs"], self.inputs)
        if recorded["format"] == FORMAT_VERSION:  # earlier releases had other code anyway
            changes += find_changed_code(recorded["inputs"]["code"], self.inputs["code"])
        return changes

    def _check_directory(self) -> list[str]:
        """Raise if the directory holds another command's run. Return why its run is outdated."""
        recorded = _read_record(self.directory)
        if recorded:
            recorded["flags"] = self._get_recorded_flags(recorded)
        run_directory.check_run_directory(self.directory, recorded, self.record)
        if not recorded:
            return []
        changes = self.find_changes(recorded)
        if not changes and run_directory.find_changed_flags(
            recorded["flags"], self.record["flags"]
        ):
            changes = ["the defaults"]
        if not changes:  # the modules that it imported late must stay in the record
            self.inputs["code"] = recorded["inputs"].get("code", {}) | self.inputs["code"]
        return changes

    def _is_finished(self) -> bool:
        return all((self.directory / name).exists() for name in ("metrics.json", "model.pt"))

    def _claim_directory(self) -> None:
        changes = self._check_directory()
        if changes:
            archive_directory = run_directory.archive_run(self.directory)
            verb = "changed" if self.may_reuse else "may have changed"
            message = f"{format_items(changes)} {verb}, so this runs anew"
            message += f"; the earlier run is {archive_directory}"
            print(sanitize_text(message), file=sys.stderr)

    def write_record(self) -> None:
        """Write run.json, with the modules loaded so far. Call this before saving any output."""
        self.inputs["code"] |= compute_code_fingerprint()
        write_json(self.directory / "run.json", self.record, indent=2)

    def execute_run(
        self,
        function: Callable[[DeviceConfig], None],
        device_config: DeviceConfig,
        distributed: DistributedContext,
    ) -> None:
        """Call `function`, which saves the outputs, unless the stored ones are up to date."""
        with ExitStack() as stack:
            # A finished run needs no lock, so it can be reported from a read-only disk.
            if distributed.is_main_process and (self._check_directory() or not self._is_finished()):
                stack.enter_context(lock_directory(self.directory, wait=False))
                self._claim_directory()
            stack.enter_context(distributed.join_process_group(device_config.device))
            distributed.barrier()
            self.is_reused = self._is_finished()
            if self.is_reused:
                return
            if self.args.deterministic:
                stack.enter_context(use_deterministic_algorithms())
            if distributed.world_size == 1:
                device_config.retry_on_out_of_memory(function)
            else:
                function(replace(device_config, reserved_bytes=DISTRIBUTED_RESERVED_BYTES))
