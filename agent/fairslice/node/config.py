"""The agent's configuration file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from fairslice.core.errors import InputError, quoted
from fairslice.core.request import suggest
from fairslice.core.turns import DEFAULT_WINDOW_NS
from fairslice.core.units import MS

MAX_FILE_BYTES = 64 * 1024


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError("write an absolute path")
    return path


def _gpu_name(value: object) -> int | str:
    text = str(value).strip() if type(value) in (int, str) else ""
    if text.isascii() and text.isdigit():
        return int(text)
    if text.upper().startswith("GPU-"):
        return "GPU-" + text[4:].lower()
    raise ValueError("name a GPU by its index or its UUID, as `nvidia-smi -L` shows them")


HostPath = Annotated[Path, AfterValidator(_absolute)]
GpuName = Annotated[int | str, BeforeValidator(_gpu_name)]


class _Section(BaseModel):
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
        # A key with nothing after it is one whose contents were commented out.
        return {key: value for key, value in values.items() if value is not None}


class GpuChoice(_Section):
    include: tuple[GpuName, ...] | None = Field(default=None, min_length=1)
    exclude: tuple[GpuName, ...] = ()


class Config(_Section):
    version: Annotated[
        Literal["1"], BeforeValidator(lambda value: str(value) if type(value) is int else value)
    ]
    injection: Literal["envvar", "cdi", "volume-mounts", "host-paths"] = "envvar"
    cdi_kind: str = Field(default="nvidia.com/gpu", pattern=r"^[\w.-]+/[\w.-]+$")
    driver_root: HostPath | None = None
    gpus: GpuChoice = GpuChoice()
    kubelet_root: HostPath = Path("/var/lib/kubelet")
    confirm_before_start: bool = False
    pacing_window_ms: float = Field(default=DEFAULT_WINDOW_NS / MS, ge=0.5, le=100)

    @model_validator(mode="after")
    def _needs_driver_root(self) -> Self:
        if self.injection == "host-paths" and self.driver_root is None:
            raise ValueError("injection: host-paths needs driverRoot, the folder that holds the driver")
        return self

    def with_driver(self, root: Path) -> "Config":
        return self.model_copy(update={"injection": "host-paths", "driver_root": root})


DEFAULTS = Config(version="1")


class _Loader(yaml.SafeLoader):
    """PyYAML lets a repeated key replace the first without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{quoted(key.value)} is given twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES // 1024} KiB: is it the right file?")
        documents = [each for each in yaml.load_all(data, _Loader) if each is not None]
        if len(documents) > 1:
            raise InputError(f"{path} holds {len(documents)} YAML documents: keep one")
        return Config.model_validate(documents[0] if documents else {})
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except ValidationError as error:
        raise InputError(f"{path}: {'; '.join(map(_describe, error.errors()))}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: not UTF-8 text, at byte {error.position}: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {error}") from None


def _describe(error: ErrorDetails) -> str:
    where, message = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        return f"{where} is missing: begin the file with `version: 1`"
    if error["type"] == "tuple_type":
        message = "write a list, like [0, 1]"
    if isinstance(error["input"], dict | list):
        return f"{where}: {message}" if where else message
    return f"{where or 'the file'} is {quoted(error['input'])}: {message[0].lower()}{message[1:]}"
