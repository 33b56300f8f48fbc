"""A `_target_` with its arguments: checked when the config is loaded, and built later."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hyper_parallel.data.errors import ConfigError, UserError, suggest

T = TypeVar("T")
Function = Callable[..., Any]

# Hydra's own keys. `_convert_` changes nothing here, as configured values always arrive as plain Python.
_SPECIAL_KEYS = ("_args_", "_convert_", "_partial_", "_recursive_")
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
# The package's own targets that Hydra has found. That takes it milliseconds, for each source of a blend.
_found: dict[str, functools.partial[Any]] = {}


class Target(Generic[T]):
    """A callable, or its dotted name, with configured arguments, which read as attributes."""

    def __init__(self, _target_: str | Callable[..., T], **arguments: Any) -> None:
        self._load({"_target_": _target_, **arguments}, "", None)

    @classmethod
    def from_config(cls, node: Any, key: str, shipped: Callable[[], Iterable[Function]] | None = None) -> "Target[Any]":
        """From a DictConfig or a dict. `key` is its dotted path, for messages.

        A section keeps the shipped YAML's keys when its `_target_` is swapped. With `shipped`, which lists the built-in
        callables of the section, a key that the new one does not name is dropped if it is None or their default.
        """
        if isinstance(node, Target):
            return node
        target = cls.__new__(cls)
        target._load(plain_section(node, key), key, shipped)
        return target

    def _load(self, values: dict[str, Any], key: str, shipped: Callable[[], Iterable[Function]] | None) -> None:
        self._key = key
        self._target = values.pop("_target_", None)
        self._special = {name: values.pop(name) for name in _SPECIAL_KEYS if name in values}
        self._arguments = {name: plain(value, self._path(name)) for name, value in values.items()}
        self._deferred = self._find()
        self._named, takes_any = _parameters(self.callable)
        named = self._named
        for name in [name for name in self._arguments if name not in named]:
            if shipped is not None and _is_left_over(name, self._arguments[name], shipped):
                del self._arguments[name]
            elif not takes_any:
                raise ConfigError(
                    f"{self._path(name)} is not an option of {self._name}.{suggest(name, named)} "
                    f"It takes: {', '.join(named) or 'nothing'}."
                )
        for name, value in self._arguments.items():
            self._map_nested(value, self._path(name), lambda nested: nested)

    @property
    def _name(self) -> str:
        return self._target if isinstance(self._target, str) else dotted_name(self._target)

    @property
    def callable(self) -> Callable[..., T]:
        """The class or function that `_target_` names."""
        return self._deferred.func

    @property
    def arguments(self) -> dict[str, Any]:
        """The configured arguments as plain Python, with nested `_target_`s not yet built."""
        return {name: _copy(value) for name, value in self._arguments.items()}

    def with_arguments(self, **values: Any) -> "Target[T]":
        """A copy in which these arguments have these values, exactly as they are given."""
        other = type(self).__new__(type(self))
        vars(other).update(vars(self), _arguments=self._arguments | values)
        return other

    def accepts(self, name: str) -> bool:
        """Whether the callable names this parameter. A `**kwargs` does not count."""
        return name in self._named

    def to_dict(self) -> dict[str, Any]:
        """The `_target_` and its arguments, as they are written in YAML."""
        return {"_target_": self._name, **self._special, **self.arguments}

    def build(self, **runtime: Any) -> T:
        """Call the target. It gets those `runtime` arguments that it names, and they override configured ones."""
        return self._call(runtime, may_wait=False)

    def build_callback(self, **runtime: Any) -> Any:
        """Build a callback such as `pack_fn`.

        A class or a factory is called, and a plain function is partially applied.
        """
        return self._call(runtime, may_wait=not inspect.isclass(self.callable))

    def _call(self, runtime: Mapping[str, Any], may_wait: bool) -> Any:
        deferred = self._deferred
        keywords = {name: value for name, value in runtime.items() if self.accepts(name) or name in self._arguments}
        for name, value in self._arguments.items():
            if name not in keywords:
                keywords[name] = self._map_nested(value, self._path(name), Target.build)
        positional = self._map_nested(self._special.get("_args_", []), self._path("_args_"), Target.build)
        bound = functools.partial(deferred.func, *deferred.args, *positional, **{**deferred.keywords, **keywords})
        missing = _missing(bound)
        if self._special.get("_partial_") or (missing and may_wait):
            return bound if bound.args or bound.keywords else bound.func
        if missing:
            raise ConfigError(f"{self._name} needs a value for {missing[0]}. Set +{self._path(missing[0])}=...")
        return deferred(*positional, **keywords)

    def _find(self) -> functools.partial[T]:
        """Have Hydra import and check the callable.

        Arguments are added later: Hydra would turn a dataclass into config.
        """
        if callable(self._target):
            return functools.partial(self._target)
        option = self._path("_target_")
        if not isinstance(self._target, str):
            raise ConfigError(f"{option} must be the dotted name of a class or a function, not {self._target!r}.")
        module, _, name = self._target.rpartition(".")
        if (known := _found.get(self._target)) and known.func is getattr(sys.modules.get(module), name, None):
            return known
        try:
            found = instantiate({"_target_": self._target, "_partial_": True})
        except InstantiationException as error:
            *_, cause = _causes(error)
            if isinstance(cause, UserError):
                raise cause from None
            raise ConfigError(
                f"{option}={self._target} cannot be loaded: {str(cause).strip().rstrip('.')}. "
                "Check its spelling, and that its module is installed or on PYTHONPATH."
            ) from error
        if module.startswith("hyper_parallel."):
            _found[self._target] = found
        return found

    def _map_nested(self, value: Any, key: str, action: Callable[["Target[Any]"], Any]) -> Any:
        if not self._special.get("_recursive_", True):
            return _copy(value)
        if isinstance(value, Target) or (type(value) is dict and "_target_" in value):
            return action(Target.from_config(value, key))
        if type(value) is dict:
            return {name: self._map_nested(item, f"{key}.{name}", action) for name, item in value.items()}
        if type(value) is list:
            return [self._map_nested(item, f"{key}.{place}", action) for place, item in enumerate(value)]
        return value

    def _path(self, name: str) -> str:
        return f"{self._key}.{name}" if self._key else name

    def __getattr__(self, name: str) -> Any:
        arguments = self.__dict__.get("_arguments", {})
        if name not in arguments:
            raise AttributeError(f"The target has no argument {name!r}.{suggest(name, arguments)}")
        return arguments[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_config, ({"_target_": self._target, **self._special, **self._arguments}, self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"Target({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


def dotted_name(function: Any) -> str:
    """The name by which `_target_` would import the function."""
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"


def plain(node: Any, key: str) -> Any:
    """Resolve a config node to plain Python values. Any other value is returned as it is."""
    if not OmegaConf.is_config(node):
        return node
    try:
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        for cause in _causes(error):
            if isinstance(cause, UserError):
                raise cause from None
        raise ConfigError(f"{error.full_key or key}: {str(error).splitlines()[0]}") from error


def plain_section(node: Any, key: str) -> dict[str, Any]:
    """Resolve a config section to a new dict."""
    values = plain(node, key)
    if not isinstance(values, Mapping):
        raise ConfigError(f"{key}={values!r} must be a section, such as {{_target_: my_module.my_function}}.")
    return dict(values)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _copy(value: Any) -> Any:
    if isinstance(value, Target):
        return value.to_dict()
    if type(value) is dict:
        return {name: _copy(item) for name, item in value.items()}
    return [_copy(item) for item in value] if type(value) is list else value


def _parameters(function: Function) -> tuple[dict[str, inspect.Parameter], bool]:
    """A callable's named parameters, and whether it takes others. A class's `**kwargs` adds its base's parameters."""
    bases: tuple[Any, ...] = function.__mro__[1:-1] if inspect.isclass(function) else ()
    named: dict[str, inspect.Parameter] = {}
    for layer in (function, *(base for base in bases if "__init__" in vars(base))):
        try:
            parameters = inspect.signature(layer).parameters.values()
        except ValueError:  # A built-in with no signature.
            break
        named |= {each.name: each for each in parameters if each.kind in _NAMED and each.name not in named}
        if not any(each.kind is inspect.Parameter.VAR_KEYWORD for each in parameters):
            return named, layer is not function
    return named, True


def _missing(call: functools.partial[Any]) -> list[str]:
    """The parameters that still need a value."""
    try:
        parameters = inspect.signature(call).parameters.values()
    except ValueError:
        return []
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [each.name for each in parameters if each.default is each.empty and each.kind not in variadic]


def _is_left_over(name: str, value: Any, shipped: Callable[[], Iterable[Function]]) -> bool:
    if value is None or (type(value) is dict and value and all(each is None for each in value.values())):
        return True
    parameters = [_parameters(function)[0].get(name) for function in shipped()]
    defaults = [each.default for each in parameters if each is not None]
    return any(value == (list(default) if isinstance(default, tuple) else default) for default in defaults)
