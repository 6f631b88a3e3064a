"""Rows as instances of a caller's class. Its own library converts and validates them."""

import dataclasses
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, Generic
from uuid import UUID

import msgspec

from shardkv.values import R, Row
from shardkv_proto.encoding.scalars import native
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest, ModelMismatch

_KEPT = (bytes, bytearray, datetime, Decimal, UUID)  # Which would otherwise become text.


class Model(ABC, Generic[R]):
    def __init__(self, kind: type[R], schema: Schema) -> None:
        self._kind, self._schema = kind, schema

    def load(self, row: Row) -> R:
        try:
            return self._validate(row)
        except (ValueError, TypeError, msgspec.ValidationError) as error:
            key = ", ".join(reprlib.repr(row.get(name)) for name in self._schema.names)
            message = f"the stored row ({key}) is not a {self._kind.__name__}: {error}"
            raise ModelMismatch(message, row) from error

    def dump(self, given: object) -> Mapping[str, Any]:
        """A mapping is taken too, if it makes a valid instance."""
        name = self._kind.__name__
        if not isinstance(given, (self._kind, Mapping)):
            raise InvalidRequest(f"a row of this table is a {name}, not {type(given).__name__}")
        try:
            return self._fields(given)
        except (ValueError, TypeError, msgspec.ValidationError) as error:
            raise InvalidRequest(f"the row is not a valid {name}: {error}") from None

    @abstractmethod
    def _validate(self, fields: Mapping[str, Any]) -> R: ...

    @abstractmethod
    def _fields(self, given: Any) -> Mapping[str, Any]: ...


def model_of(kind: type[R] | None, schema: Schema) -> Model[R] | None:
    if kind is None:
        return None
    if isinstance(kind, type):
        if hasattr(kind, "__pydantic_validator__"):
            return _Pydantic(kind, schema)
        is_struct = issubclass(kind, msgspec.Struct) and not kind.__struct_config__.array_like
        if is_struct or dataclasses.is_dataclass(kind):
            return _Msgspec(kind, schema)
    raise InvalidRequest(
        f"{kind!r} is no model: give a dataclass, a pydantic model, or a msgspec Struct that is "
        "not array_like"
    )


class _Msgspec(Model[R]):
    """For dataclasses too."""

    def _validate(self, fields: Mapping[str, Any]) -> R:
        return msgspec.convert(fields, self._kind, builtin_types=(bytes,), str_keys=True)

    def _fields(self, given: Any) -> Mapping[str, Any]:
        # Making an instance checks nothing, and what is stored must be read back as the model.
        valid = self._validate(plain := _restored(given, _builtins(given)))
        _check_kept(plain, valid)
        fields: Mapping[str, Any] = _restored(valid, _builtins(valid))
        return fields


def _builtins(value: object) -> Any:
    return msgspec.to_builtins(value, builtin_types=_KEPT, str_keys=True, enc_hook=_scalar)


def _check_kept(given: Any, valid: Any) -> None:
    """Each library passes over the names that a class lacks, and a write would lose them."""
    pairs: Iterable[tuple[Any, Any]] = ()
    if isinstance(given, list | tuple) and isinstance(valid, list | tuple):
        pairs = zip(given, valid, strict=False)
    elif isinstance(given, Mapping) and isinstance(valid, Mapping):
        pairs = (
            zip(given.values(), valid.values(), strict=False) if len(given) == len(valid) else ()
        )
    elif isinstance(given, Mapping) and (attributes := _attributes(valid.__class__)) is not None:
        _check_names(given, attributes, type(valid))
        pairs = ((part, getattr(valid, attributes[name], None)) for name, part in given.items())
    for pair in pairs:
        if isinstance(pair[0], list | tuple | Mapping):
            _check_kept(*pair)


def _check_names(given: Iterable[str], known: Container[str], kind: type) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"{kind.__name__} has no field {name!r}, so its value would be lost")


@lru_cache(maxsize=256)
def _attributes(kind: Any) -> dict[str, str] | None:
    """For each name that a model takes, its attribute. None if it has its own rule for names."""
    if issubclass(kind, msgspec.Struct):
        tag = kind.__struct_config__.tag_field
        names = zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True)
        return dict(names) | ({tag: ""} if tag else {})
    if (fields := getattr(kind, "__pydantic_fields__", None)) is not None:
        config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
        hooks = kind.__pydantic_decorators__
        aliases = [(field.validation_alias or name, name) for name, field in fields.items()]
        if (
            config.get("extra")
            or getattr(kind, "__pydantic_root_model__", False)
            or any(each.info.mode != "after" for each in hooks.model_validators.values())
            or not all(isinstance(alias, str) for alias, _ in aliases)
        ):
            return None
        return dict.fromkeys(hooks.computed_fields, "") | {n: n for n in fields} | dict(aliases)
    if dataclasses.is_dataclass(kind):
        return {field.name: field.name for field in dataclasses.fields(kind)}
    return None


def _scalar(value: object) -> object:
    if isinstance(value, datetime) and native(value) is not None:  # A subclass, such as pandas'.
        return datetime.combine(value.date(), value.timetz())
    if type(plain := native(value)) is type(value):
        raise TypeError(f"it holds a {type(value).__name__}")
    return plain


def _restored(original: Any, built: Any) -> Any:
    """Put back what msgspec loses: it makes sets lists, and leaves out a dataclass's defaults."""
    if isinstance(original, list | tuple | set | frozenset):
        items = list(map(_restored, original, built))
        return _as_set(items) if isinstance(original, set | frozenset) else items
    if type(built) is not dict:
        return built
    if isinstance(original, Mapping):
        parts = dict(zip(built, original.values(), strict=True))
    elif isinstance(original, msgspec.Struct):
        names = zip(original.__struct_encode_fields__, original.__struct_fields__, strict=True)
        parts = {stored: getattr(original, name) for stored, name in names}
    else:
        for field in dataclasses.fields(original) if dataclasses.is_dataclass(original) else ():
            default = getattr(original, field.name, msgspec.UNSET)
            if field.name not in built and default is not msgspec.UNSET:
                built[field.name] = _builtins(default)
        parts = {name: getattr(original, name, None) for name in built}
    return {name: _restored(parts.get(name), value) for name, value in built.items()}


def _as_set(items: Any) -> Any:
    """A set of containers or of models is stored as a list, which its library makes a set again."""
    is_nested = any(isinstance(item, list | tuple | dict | set) for item in items)
    return items if is_nested else set(items)


class _Pydantic(Model[R]):
    def __init__(self, kind: type[R], schema: Schema) -> None:
        from pydantic import TypeAdapter
        from pydantic_core import to_jsonable_python

        super().__init__(kind, schema)
        self._adapter, self._as_json = TypeAdapter(kind), to_jsonable_python
        for name, field in getattr(kind, "__pydantic_fields__", {}).items():
            if field.serialization_alias not in (None, name, field.validation_alias):
                raise InvalidRequest(
                    f"{kind.__name__}.{name} would be stored under a name that is not read back: "
                    "give it one alias for both"
                )

    def _validate(self, fields: Mapping[str, Any]) -> R:
        return self._adapter.validate_python(dict(fields), strict=False, by_name=True)

    def _fields(self, given: Any) -> Mapping[str, Any]:
        if isinstance(given, self._kind):  # A subclass is written as its base.
            valid, base = given, getattr(self._kind, "__pydantic_fields__", {})
            _check_names(getattr(given, "__pydantic_fields__", ()), base, self._kind)
        else:
            _check_kept(given, valid := self._validate(given))
        dumped = self._adapter.dump_python(valid, by_alias=True, round_trip=True, warnings="error")
        fields: Mapping[str, Any] = self._storable(dumped)
        return fields

    def _storable(self, value: Any) -> Any:
        """What no row holds, such as a date, an enum or a URL, is stored as it would be in JSON."""
        if isinstance(value, dict):
            return {self._name(name): self._storable(item) for name, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            items = list(map(self._storable, value))
            return _as_set(items) if isinstance(value, set | frozenset) else items
        if hasattr(value, "get_secret_value"):
            raise TypeError("a secret would be stored as asterisks: give its field a serializer")
        value = native(value)
        is_held = value is None or isinstance(value, (str, int, float, *_KEPT))
        return value if is_held else self._as_json(value)

    def _name(self, key: object) -> object:
        return key if isinstance(key, str) else next(iter(self._as_json({key: None})))
