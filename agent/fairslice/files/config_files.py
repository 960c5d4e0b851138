"""Versioned YAML files that people write by hand."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.request import suggest
from fairslice.files.yaml_loader import YamlError, load_all

MAX_FILE_BYTES = 256 * 1024

Version = Annotated[Literal["1"], BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class Section(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("write a map of keys and values")
        known = [to_camel(name) for name in cls.model_fields]
        for key in values:
            if key not in known:
                raise ValueError(f"unknown key {quoted(key)}; {suggest(str(key), known)}")
        numeric = {
            to_camel(name)
            for name, f in cls.model_fields.items()
            if f.annotation in (int, float, int | None, float | None)
        }
        for key in numeric & values.keys():
            if isinstance(values[key], bool):  # pydantic would read `yes` as 1
                raise ValueError(f"{key} is {quoted(values[key])}: write a number")
        # A key with nothing after it is one whose contents were commented out.
        return {key: value for key, value in values.items() if value is not None}


S = TypeVar("S", bound=Section)


def load(path: Path, kind: type[S]) -> S:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES // 1024} KiB: is it the right file?")
        documents = [value for value, _ in load_all(data, as_kubernetes=False)]
        if len(documents) > 1:
            raise InputError(f"{path} holds {len(documents)} YAML documents: keep one")
        return kind.model_validate(documents[0] if documents else {})
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except YamlError as error:
        raise InputError(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from None
    except ValidationError as error:
        raise InputError(f"{path}: {'; '.join(map(_describe, error.errors()))}") from None


def _describe(error: ErrorDetails) -> str:
    where, message = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        return f"{where} is missing: " + (
            "begin the file with `version: 1`" if where == "version" else "add it"
        )
    if error["type"] == "tuple_type":
        message = "write a list"
    if isinstance(error["input"], dict | list):
        return f"{where}: {message}" if where else message
    return f"{where or 'the file'} is {quoted(error['input'])}: {message[0].lower()}{message[1:]}"
