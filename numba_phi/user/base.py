"""`UserKernel`: what the public classes share. It keeps the present `Version`, and calls that."""

import functools
import inspect
import secrets
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, NoneType
from typing import Any, ClassVar, Self

import numpy as np

from ..compiler import pickles
from ..compiler.body.entry import Absent
from ..compiler.kernel_cache import compiling
from ..core import checks
from ..core.adapters import by_type
from ..core.saved import restore
from ..core.tensor import Array, Shape
from ..ops import calls
from ..ops.definition import Args, Result, as_list
from . import promotion
from .signature import NO_ARRAYS, Arguments, Signature
from .version import Version

_PLAIN_SCALARS = bool, int, float, np.float32, np.float64
by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def signature_of(function: Callable[..., Any]) -> str:
    """Return a function's name and its parameters, without their annotations or defaults."""
    parameters = inspect.signature(function).parameters.values()
    names = ("*" * (each.kind is each.VAR_POSITIONAL) + each.name for each in parameters)
    return f"{function.__name__.strip('<>')}({', '.join(names)})"


def _shown(option: object) -> str:
    if isinstance(option, tuple | list):
        return f"({', '.join(map(_shown, option))})"
    return str(getattr(option, "__name__", option)).strip("<>")


def plain_function(op: str, function: Any) -> FunctionType:
    """Check a kernel's function, which Numba may have wrapped already."""
    plain = function if inspect.isfunction(function) else getattr(function, "py_func", function)
    if not inspect.isfunction(plain):
        raise TypeError(f"{op}: needs a plain function, got {function!r}")
    if plain.__code__.co_kwonlyargcount or plain.__code__.co_flags & inspect.CO_VARKEYWORDS:
        raise TypeError(f"{plain.__name__}: a kernel cannot have keyword-only parameters")
    return plain


class UserKernel:
    """A user's function as an operator."""

    _CALL_OPTIONS: ClassVar[
        Sequence[str]
    ] = ()  # the keywords of a call that are not the function's
    _SKIPPED: ClassVar[int] = 0  # the function's first parameters, which a call does not give
    IS_TRACED: ClassVar[bool] = False  # its function takes whole arrays, and runs in Python
    IS_OPERATOR: ClassVar[bool] = False  # and that function launches other kernels
    __call__: Callable[..., Result]
    ptx: Callable[..., str]

    def _set_up(self, cls: type[Version], function: FunctionType, options: dict[str, Any]) -> None:
        self._bind(function, options)
        self._take(cls(function, options, {}))

    def _bind(self, function: FunctionType, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function, self._options, self._name = function, options, function.__name__
        self._token = secrets.token_hex(8)
        by_token[self._token] = self  # a graph that `torch.compile` is making names it so
        self._orders: dict[tuple[object, ...], list[str]] = {}
        names = inspect.signature(function, follow_wrapped=False).parameters
        options_of_call = inspect.signature(self.__call__).parameters.keys() & {"out"}
        options_of_call.update(self._CALL_OPTIONS)
        self._namesakes = [x for x in enumerate(names) if x[1] in options_of_call]

    def _take(self, version: Version) -> None:
        version.kernel = weakref.ref(self)
        self._version: Any = version
        self._calls: dict[Hashable, calls.Generated] = {}  # by the options and the classes

    def _present(self) -> Any:
        """Return the version that has the code and the constants that Python would see now."""
        if any(has_changed() for has_changed in self._version.tests):
            with compiling():
                if (version := self._version.refreshed()) is not self._version:
                    self._take(version)
        return self._version

    def _maker(self) -> Callable[..., "UserKernel"]:
        """Return what makes such a kernel of a function and the options."""
        return type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by value, so that a kernel from a notebook cell can travel to a worker."""
        return restore, ("kernel", pickles.dumps((self._maker(), self._function, self._options)))

    def __copy__(self) -> Self:
        """A copy is the kernel itself, as for a function, and so follows the same globals."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        options = "".join(f", {k}={_shown(x)}" for k, x in self._options.items() if x is not None)
        return f"<{type(self).__name__} {signature_of(self._function)}{options}>"

    # ---- A call's arguments ----

    def _call_options(self) -> Hashable:
        """Check the keywords in `_CALL_OPTIONS`, and return them for a `Signature`."""
        return None

    def _check_namesakes(self, count: int, out: Array, options: Any) -> None:
        """Refuse a call in which a keyword could mean an option or the function's parameter."""
        for name in (name for place, name in self._namesakes if place >= count):
            own = inspect.signature(self._function, follow_wrapped=False).parameters[name].default
            is_clear = out is None
            if name != "out":  # an option that is left out looks like one that has its default
                call = inspect.signature(self.__call__).parameters
                usual = self._call_options(**{x: call[x].default for x in self._CALL_OPTIONS})
                is_usual = getattr(options, name) == getattr(usual, name)
                is_clear = own == call[name].default and is_usual
            if not is_clear:
                raise TypeError(
                    f"{self._name}: {name} is both a parameter and an option of the call: "
                    "give the parameter by position, or rename it"
                )

    def _in_order(self, args: Args, named: dict[str, object]) -> Args:
        """Put named arguments after the others."""
        if not named:
            return args
        key, count = (len(args), *named), self._SKIPPED + len(args)
        if key not in self._orders:
            names = checks.arguments(self._name, self._function, count, named)
            self._orders[key] = names[count : max(map(names.index, named)) + 1]
        return *args, *[named.get(name, Absent.DEFAULT) for name in self._orders[key]]

    def _sorted(self, args: Args, out: Array, options: Hashable) -> Arguments:
        return Arguments.of(self._name, args, out, options)

    def _ordered(
        self, args: Args, named: dict[str, Array], out: Array, options: Hashable
    ) -> Arguments:
        return self._sorted(self._in_order(args, named), out, options)

    def _arguments(
        self, args: Args, named: dict[str, Array], out: Array, options: Hashable
    ) -> Arguments:
        """Return the arguments of the `Op`."""
        self._check_namesakes(len(args), out, options)
        call = self._ordered(args, named, out, options)
        library = call.signature.array_kind.library
        if self._version.AUTOCASTS and promotion.under_autocast(call.arrays, library):
            marked = call.signature.with_arrays(lambda _, x: x._replace(is_autocast=True))
            call = call._replace(signature=marked)
        return call._replace(arrays=call.arrays or (NO_ARRAYS if out is None else as_list(out))[:1])

    def _listing(self, args: Args, named: dict[str, Array], options: Hashable = None) -> str:
        return self._present().ptx(self._ordered(args, named, None, options))[0]

    def _grad(
        self, args: Args, named: dict[str, Array], grad: Result, options: Hashable
    ) -> tuple[Array, ...]:
        call = self._ordered(args, named, None, options)
        return self._present().gradients(call, grad)

    def _check_accesses(self, /, *args: Array, **named: Array) -> None:
        ordered = self._in_order(args, named)
        self._present().check_accesses(ordered, self._sorted(ordered, None, None))

    # ---- A call ----

    def _run(
        self, args: Args, named: dict[str, Array], out: Array, options: Hashable, sizes: Shape = ()
    ) -> Result:
        """Run a call. `sizes` are any that its arguments do not give."""
        if named and not self._namesakes:
            args, named = self._in_order(args, named), {}
        generated = not named and self._calls.get((options, *map(type, args)))
        if generated and (result := generated(args, out, sizes)) is not NotImplemented:
            return result
        version, call = self._present(), self._arguments(args, named, out, options)
        result = version.op(call.arrays, call.signature, call.sizes + sizes, call.scalars, out=out)
        if not any(place >= len(args) for place, _ in self._namesakes) and not named:
            self._generate(version, tuple(map(type, args)), call, (options, *map(type, args)))
        return result

    def _recorded(
        self, args: Args, named: dict[str, Array], out: Array, options: Hashable, run: Any
    ) -> Result:
        """Give a call to `run(op, arguments, out)`, which puts it in a framework's graph."""
        return run(self._present().op, self._arguments(args, named, out, options), out)

    def _numbers(
        self, classes: Sequence[type], signature: Signature
    ) -> tuple[str, str, list[str]] | None:
        """Return the source of the sizes and the scalars, and tests for numbers of other kinds."""
        is_plain = (cls in by_type or cls in (*_PLAIN_SCALARS, NoneType) for cls in classes)
        kinds = zip(classes, signature.own, strict=True)
        if not (all(is_plain) and all(y is int for x, y in kinds if x is int)):
            return None
        scalars = [f"x{k}" for k, cls in enumerate(classes) if cls in _PLAIN_SCALARS]
        changes = [f"not 0 <= x{k} < 2**63" for k, cls in enumerate(classes) if cls is int]
        return "sizes", calls.listed(scalars), changes

    def _generate(
        self, version: Version, classes: tuple[type, ...], call: Arguments, key: Hashable
    ) -> calls.Generated | None:
        """Write out the call for arguments of these classes, if none of them needs converting.

        It gives `NotImplemented` once anything has changed that the signature depends on.
        """
        pairs, signature = list(enumerate(classes)), call.signature
        arrays = [f"x{k}" for k, cls in pairs if cls in by_type]
        if not (arrays and (numbers := self._numbers(classes, signature))):
            return None
        (sizes, scalars, changes), kind = numbers, signature.array_kind
        default_now = promotion.default_of(kind.library)
        changes += ["default_now() != default"] * bool(kind.library)
        if version.AUTOCASTS and kind.library:
            changes.append(f"autocasts({calls.listed(arrays)}, kind.library) != kind.is_autocast")
        preamble = [
            f"{calls.listed([f'x{k}' for k, _ in pairs])} = args",
            "for has_changed in tests:",
            "    if has_changed(): return NotImplemented",
            f"if {' or '.join(changes) or False}: return NotImplemented",
        ]
        known = {"default_now": default_now, "default": default_now(), "kind": kind}
        known.update(tests=version.tests, autocasts=promotion.under_autocast)
        generated = calls.generate(
            version.op,
            preamble,
            arrays,
            attrs=f"(places, signature, {sizes})",
            scalars=f"({scalars},)",
            args=f"([{', '.join(arrays)}], signature, {sizes}, {scalars})",
            parameters="args, out, sizes",
            places=range(len(arrays)),
            signature=signature,
            **known,
        )
        with compiling():
            if version is self._version:
                self._calls[key] = generated
        return generated


class Pinned:
    """A kernel that a function names, as it was in the snapshot. It is made at its first use."""

    def __init__(self, recipe: Any = None) -> None:
        self._recipe = recipe

    @classmethod
    def at(cls, kind: type[UserKernel], version: Version) -> Self:
        return cls(functools.partial(_at_version, kind, version))

    def __reduce__(self) -> tuple[Any, ...]:
        return Pinned, (), {"_recipe": self._recipe}

    @functools.cached_property
    def _kernel(self) -> UserKernel:
        return vars(self).setdefault("_kernel", self._recipe())  # so that all threads get one

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self._kernel(*args, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_recipe", "_kernel"):
            raise AttributeError(name)
        return getattr(self._kernel, name)


def _at_version(cls: type[UserKernel], version: Version) -> UserKernel:
    """Make a kernel that never changes. It shares its compiled code with the version."""
    kernel = object.__new__(cls)
    twin = type(version)(version.function, version.options, {**version._bodies})
    twin.tests.clear()
    kernel._bind(version.function, version.options)
    kernel._take(twin)
    kernel._present = lambda: twin  # type: ignore[method-assign]
    return kernel


def _unpickled(pickled: bytes) -> UserKernel:
    """Rebuild a kernel. A worker gets it with every task, so keep the one that has the plans."""
    make, function, options = pickles.loads(pickled)
    kernel = make(function, **options)
    try:
        digests = [each.digest for each in kernel._version.snapshots()]
    except TypeError:  # which its first call reports
        return kernel
    return _slot(pickled, *digests).setdefault("kernel", kernel)


@functools.lru_cache(maxsize=64)
def _slot(*key: object) -> dict[str, UserKernel]:
    return {}
