"""WfCommons' WfFormat, versions 1.4 to 1.6."""

from collections.abc import Collection
from typing import Any, NamedTuple

from lit_rl_datamodules import InputError
from lit_rl_envs.reading import fields, listed, located, need, number

MAX_BYTES = 1e18

# These keys tell of the run that was recorded. They ask nothing of a new schedule.
ABOUT_INSTANCE = ("schemaVersion", "createdAt", "runtimeSystem", "wms")
ABOUT_WORKFLOW = ("repo", "runName")
ABOUT_RUN = ("makespanInSeconds", "makespan", "executedAt", "machines", "metrics")
ABOUT_TASK = ("type", "category", "command")
MEASURED = (
    *("executedAt", "startedAt", "launchDir", "machine", "machines", "priority", "cores", "coreCount", "avgCPU"),
    *("memory", "memoryInBytes", "readBytes", "writtenBytes", "bytesRead", "bytesWritten"),
    *("energy", "energyInKWh", "avgPower", "avgPowerInW"),
)


class Task(NamedTuple):
    seconds: float
    parents: list[str]
    children: list[str]
    reads: set[str]
    writes: dict[str, float]
    """The bytes of each file."""


def tasks(instance: Any) -> dict[str, Task]:
    """An instance's tasks by their ids."""
    workflow = need(fields(instance, "the instance", ("workflow",), ABOUT_INSTANCE), "workflow")
    if isinstance(workflow, dict) and "specification" in map(str.lower, workflow):
        return _since_1_5(fields(workflow, "`workflow`", ("specification", "execution"), ABOUT_WORKFLOW))
    return _in_1_4(fields(workflow, "`workflow`", ("tasks",), (*ABOUT_WORKFLOW, *ABOUT_RUN)))


def _since_1_5(workflow: dict[str, Any]) -> dict[str, Task]:
    specification = fields(need(workflow, "specification"), "`specification`", ("tasks", "files"), ("metrics",))
    execution = fields(need(workflow, "execution"), "`execution`", ("tasks",), ABOUT_RUN)
    keys = ("id", "parents", "children", "inputFiles", "outputFiles")
    entries = _by_key(need(specification, "tasks"), "task", keys, ABOUT_TASK)
    files = _by_key(specification.get("files", []), "file", ("id", "sizeInBytes"))
    runs = _by_key(need(execution, "tasks"), "run", ("id", "runtimeInSeconds"), (*ABOUT_TASK, *MEASURED))
    found = {}
    for key, entry in entries.items():
        with located(f"task {key!r}"):
            parents, children, inputs, outputs = (_names(entry, part) for part in keys[1:])
            for kind, names in (("input", inputs), ("output", outputs)):
                if unknown := set(names) - files.keys():
                    raise InputError(f"its {kind} {min(unknown)!r} is not among `files`.")
            writes = {name: _size(files[name]) for name in outputs}
            found[key] = Task(_seconds(runs.get(key, {})), parents, children, set(inputs), writes)
    if unknown := runs.keys() - entries.keys():
        raise InputError(f"the task {min(unknown)!r} is in `execution`, but not in `specification`.")
    return found


def _in_1_4(workflow: dict[str, Any]) -> dict[str, Task]:
    keys = ("name", "parents", "children", "files", "runtimeInSeconds")
    found = {}
    for key, entry in _by_key(need(workflow, "tasks"), "task", keys, (*ABOUT_TASK, *MEASURED)).items():
        with located(f"task {key!r}"):
            task = found[key] = Task(_seconds(entry), _names(entry, "parents"), _names(entry, "children"), set(), {})
            for given in listed(entry.get("files") or [], "`files`"):
                file = fields(given, "a file", ("name", "path", "link", "sizeInBytes"))
                name, link = f"{file.get('path', '')}{need(file, 'name')}", str(need(file, "link")).lower()
                if link == "input":
                    task.reads.add(name)
                elif link != "output":
                    raise InputError(f"the `link` of {name!r} must be input or output, not {link!r}.")
                elif task.writes.setdefault(name, _size(file)) != _size(file):
                    raise InputError(f"the file {name!r} comes twice.")
    return found


def _by_key(items: Any, what: str, keys: tuple[str, ...], harmless: Collection[str] = ()) -> dict[str, dict[str, Any]]:
    """Objects by the first of their `keys`. A file or a run may be repeated unchanged."""
    found: dict[str, dict[str, Any]] = {}
    for index, given in enumerate(listed(items, f"the {what}s")):
        with located(f"{what} {index}"):
            item = fields(given, "it", keys, harmless)
            name = str(need(item, keys[0]))
        if found.setdefault(name, item) is not item and (what == "task" or found[name] != item):
            raise InputError(f"the {what} {name!r} comes twice.")
    return found


def _names(entry: dict[str, Any], key: str) -> list[str]:
    return [str(each) for each in listed(entry.get(key.lower()) or [], f"`{key}`")]


def _seconds(run: dict[str, Any]) -> float:
    return number(need(run, "runtimeInSeconds"), "`runtimeInSeconds`", 0)


def _size(file: dict[str, Any]) -> float:
    return number(need(file, "sizeInBytes"), "`sizeInBytes`", 0, MAX_BYTES)
