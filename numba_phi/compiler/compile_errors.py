"""Boil Numba's report on a user's function down to the line and the reason."""

import ast
import contextlib
import dis
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import FunctionType
from typing import NoReturn

_PLACE = re.compile(r'File "(.+)", line (\d+):|(?:at|from) (\S.*?) \((\d+)\)$')
_UNKNOWN_NAME = re.compile(r"name '(\w+)' is not defined|module '.+' has no attribute '(\w+)'")
_SCAFFOLDING = re.compile(r"During|There are|- Of which|>>>|Return of|raised from|Failed in|File ")


class Refusal(Exception):
    """A function cannot be compiled, for a reason that belongs to one of its lines."""

    def __init__(self, reason: str, function: FunctionType, line: int | None = None) -> None:
        super().__init__(f"{reason:.300}\n{place(function, line)}")


def place(function: FunctionType, line: int | None = None) -> str:
    """Describe a line of a function as a traceback would."""
    path, line = function.__code__.co_filename, line or function.__code__.co_firstlineno
    source = linecache.getline(path, line, function.__globals__).strip()
    return f"  {_label(path)}, line {line}, in {function.__name__}\n    {source}".rstrip()


def _label(path: str) -> str:
    """Name a file, or a notebook's cell by its number."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        return " ".join(sys.modules["IPython"].get_ipython().compile.format_code_name(path))
    return f'File "{path}"'


def raise_at(error: BaseException, function: FunctionType, line: int) -> NoReturn:
    """Raise an error with a traceback that ends at a line of a function."""
    tree = ast.increment_lineno(ast.parse("raise error"), line - 1)
    for node in ast.walk(tree):
        vars(node).update(col_offset=-1, end_col_offset=-1)
    code = compile(tree, function.__code__.co_filename, "exec")
    scope = {"error": error}
    try:
        exec(code.replace(co_name=function.__name__), scope)
    finally:  # or the error and its traceback would keep each other, and the caller's arrays
        del error, scope["error"]
    raise AssertionError


@contextlib.contextmanager
def located(function: FunctionType) -> Iterator[None]:
    """Turn a compiler's error on this function into a `Refusal`."""
    try:
        yield
    except (Refusal, MemoryError, Warning):
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not any(frame.f_globals.get("__name__", "").startswith("numba.") for frame in frames):
            raise
        lines = [line for line in re.sub(r"\x1b\[\d+m", "", str(error)).split("\n") if line.strip()]
        reason, number = _diagnosis(lines or [repr(error)], function)
        for frame in frames:  # an error that is not Numba's own has no place in its text
            step = frame.f_locals.get("constraint") or frame.f_locals.get("inst")
            if loc := not number and getattr(step, "loc", None):
                number = loc.line
        raise Refusal(reason, function, number) from error


@contextlib.contextmanager
def explained(name: str, function: FunctionType) -> Iterator[None]:
    """Turn the compilers' errors into short ones. Their whole text stays in `__context__`."""
    try:
        with located(function):
            yield
    except Refusal as refusal:
        try:
            raise TypeError(f"{name}: cannot be compiled: {refusal}") from None
        except TypeError as short:
            short.__context__ = refusal.__cause__ or refusal
            raise


def _diagnosis(lines: list[str], function: FunctionType) -> tuple[str, int | None]:
    """Return the reason in a report, and the line of the function that it names."""
    code = function.__code__
    if unknown := _UNKNOWN_NAME.search("\n".join(lines)):
        name, reason = unknown[1] or unknown[2], unknown[0].replace("_for_kernels", "")
        for step in dis.get_instructions(function):
            if step.opname.startswith("LOAD_") and step.argval == name and step.positions:
                return reason, step.positions.lineno
    if any("cannot be determined" in line for line in lines):  # which names no useful place
        for *_, at in code.co_lines():
            if at and ":=" in linecache.getline(code.co_filename, at, function.__globals__):
                return "Numba may lose the value of a := b: assign it first", at
    for index, line in enumerate(lines):
        if found := _PLACE.search(line):
            path, number = found[1] or found[3], int(found[2] or found[4])
            is_here = os.path.basename(path) == os.path.basename(code.co_filename)
            if is_here and any(number == each for *_, each in code.co_lines()):
                return _reason(lines, index), number
    errors = [line.strip() for line in lines if re.match(r"\s*\w+Error: (?!Failed in)", line)]
    return errors[0] if errors else _reason(lines, len(lines) - 1), None


def _reason(lines: list[str], place: int) -> str:
    """Return the nearest statement above a place, without the details indented under it."""
    depth = len(lines[place]) - len(lines[place].lstrip())
    for index in range(place, -1, -1):
        line = lines[index].strip()
        if not lines[index][depth : depth + 1].isspace() and not _SCAFFOLDING.match(line):
            if line.startswith("No implementation of function"):
                return f"there is no {lines[index + 1].strip().removeprefix('>>> ')}"
            line = re.sub(r"Module\(<module '([\w.]+?)(_for_kernels)?'.*", r"\1", line)
            return re.sub(r"[.,]* (Raised from|defined at) .*", "", line)
    return lines[0]
