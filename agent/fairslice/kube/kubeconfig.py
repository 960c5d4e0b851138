"""Finds the cluster and the namespace that kubectl would use."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.request import suggest
from fairslice.kube.api import Api, Object

MAX_FILE_BYTES = 16 << 20

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_SECTIONS = {"clusters": "cluster", "users": "user", "contexts": "context"}
# These are relative to the file that names them.
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class Target(NamedTuple):
    api: Api
    namespace: str


def checked_name(text: str, kind: str) -> str:
    """It goes into a URL."""
    if not _NAME.fullmatch(text):
        raise InputError(f"{quoted(text)} is no {kind}'s name: use lower-case letters, digits, - and .")
    return text


def locate(kubeconfig: Path | None, context: str | None, namespace: str | None) -> Target:
    """The file is `kubeconfig`, else those in $KUBECONFIG, else ~/.kube/config. Failing all, a pod uses its
    service account."""
    listed = [Path(text) for text in os.environ.get("KUBECONFIG", "").split(os.pathsep) if text]
    sought = [kubeconfig] if kubeconfig else listed or [Path.home() / ".kube/config"]
    paths = [path for path in sought if kubeconfig or path.exists()]
    if not paths:
        if context or not (os.environ.get("KUBERNETES_SERVICE_HOST") and _OWN_NAMESPACE.exists()):
            raise InputError(
                f"there is no kubeconfig at {' or '.join(map(str, sought))}: give --kubeconfig, or see "
                "--help for the ways that need no cluster"
            )
        return Target(Api(), checked_name(namespace or _OWN_NAMESPACE.read_text().strip(), "namespace"))

    # The client would merge the files itself, but it lets the last current-context win, and not the first.
    files = [_read(path) for path in paths]
    entries = {
        key: {name: value for file in files[::-1] for name, value in file[key].items()} for key in _SECTIONS
    }
    context = context or next(filter(None, (file["current-context"] for file in files)), None)
    if not entries["contexts"]:
        raise InputError(f"{paths[0]} has no contexts: is it a kubeconfig?")
    if context not in entries["contexts"]:
        missing = f"no context {quoted(context)}" if context else "no current-context, so give --context"
        raise InputError(f"the kubeconfig has {missing}; {suggest(context or '', entries['contexts'])}")
    chosen = entries["contexts"][context]
    if not entries["clusters"].get(str(chosen.get("cluster")), {}).get("server"):
        raise InputError(f"context {quoted(context)} names no cluster with a server: correct the kubeconfig")
    merged: Object = {
        key: [{"name": name, inner: value} for name, value in entries[key].items()]
        for key, inner in _SECTIONS.items()
    }
    namespace = namespace or str(chosen.get("namespace") or "default")
    return Target(Api(merged, context), checked_name(namespace, "namespace"))


def _read(path: Path) -> dict[str, Any]:
    """Its current-context, and the entries of each section by name."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB: is it a kubeconfig?")
        content: Object = next(filter(None, yaml.safe_load_all(data)), {})
        sections = {
            key: {str(each["name"]): _anchored(each[inner] or {}, path) for each in content.get(key) or ()}
            for key, inner in _SECTIONS.items()
        }
        return sections | {"current-context": str(content.get("current-context") or "")}
    except OSError as error:
        raise InputError(f"cannot read the kubeconfig {path}: {error.strerror}") from None
    # YAML's own messages quote the line, which may hold a secret.
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise InputError(f"{path} is not a kubeconfig: check it with `kubectl config view`") from None


def _anchored(entry: Object, path: Path) -> Object:
    folder = path.absolute().parent
    entry = entry | {key: str(folder / entry[key]) for key in _PATHS if entry.get(key)}
    if "/" in (command := (entry.get("exec") or {}).get("command", "")):
        entry["exec"] = entry["exec"] | {"command": str(folder / command)}
    return entry
