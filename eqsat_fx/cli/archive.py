"""Reads and writes .pt2 files, and says what a file is when it is not one."""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from eqsat_fx.cli.model import Model
from eqsat_fx.cli.terminal import Failure, brief
from eqsat_fx.internals.export import load_pt2

_EXPORT = "Save the model with torch.export.save, or give FILE.py:FACTORY."
_EXPORT_AGAIN = f"Export it again with torch {torch.__version__}."
_COPY_AGAIN = "Copy or export it again."


def load(path: Path) -> Model:
    try:
        fault = _fault(path)
    except OSError as error:
        raise Failure(f"{path}: {str(error.strerror).lower()}. Check the path.") from error
    if fault:
        raise Failure(f"{path}: {fault}")
    try:
        # Unlike torch.export.load, this raises the error that stopped it.
        with path.open("rb") as file:
            contents = load_pt2(file)
    except Exception as error:
        raise Failure(f"{path}: {_load_fault(path, error)}") from error
    if len(contents.exported_programs) != 1:
        raise Failure(f"{path}: holds {len(contents.exported_programs)} programs, not 1. {_EXPORT}")
    (program,) = contents.exported_programs.values()
    return Model(str(path), program, program.example_inputs, extra_files=contents.extra_files)


def save(program: ExportedProgram, path: Path, extra_files: dict[str, Any]) -> None:
    # By way of memory, since torch's writer aborts the process if a write raises.
    content = io.BytesIO()
    torch.export.save(program, content, extra_files=extra_files)
    path.write_bytes(content.getbuffer())


def _fault(path: Path) -> str | None:
    """Why a file is no archive of a program, from its first bytes and its table of contents."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        return f"the file is empty. {_COPY_AGAIN}"
    if not head.startswith(b"PK"):
        return _other_format(head)
    try:
        with zipfile.ZipFile(path) as zipped:
            names = {name.partition("/")[2] or name for name in zipped.namelist()}
            damaged = zipped.testzip()
            # In a cut archive, zipfile finds the table of the example inputs, a zip file too.
            whole = any(entry.header_offset == 0 for entry in zipped.infolist())
    except Exception:  # zipfile has no one type for a file that it cannot read
        whole = False
    if not whole:
        return f"the file is cut short or damaged. {_COPY_AGAIN}"
    if "constants.pkl" in names:
        return f"this is TorchScript, not an exported program. {_EXPORT}"
    if "data.pkl" in names:
        return f"this is a state dict or other torch.save file, and has no graph. {_EXPORT}"
    if "serialized_exported_program.json" in names:
        return f"the archive is from torch 2.7 or older. {_EXPORT_AGAIN}"
    if any(name.startswith("data/aotinductor/") for name in names):
        return "this is an AOTInductor package, compiled already. Give the .pt2 it was made from."
    if not any(re.fullmatch(r"models/.*\.json", name) for name in names):
        return f"this zip file holds no exported program. {_EXPORT}"
    return f"the file is damaged, in {damaged}. {_COPY_AGAIN}" if damaged else None


def _other_format(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer. Run `git lfs pull`."
    if head[8:10] == b'{"':
        return f"this is a safetensors state dict, and has no graph. {_EXPORT}"
    if head.startswith(b"\x80"):
        return f"this is a pickle, such as a state dict, and has no graph. {_EXPORT}"
    if head.startswith(b"\x08"):  # protobuf's tag for field 1, which is ONNX's ir_version
        return f"this is ONNX, not an exported program. {_EXPORT}"
    return f"this is not a .pt2 archive. {_EXPORT}"


def _load_fault(path: Path, error: BaseException) -> str:
    text, cause = "", error
    while cause is not None:
        text, cause = f"{text}\n{cause}", cause.__cause__  # type: ignore[assignment]
    if missing := re.search(r"failed to resolve (\S+) to an operator", text):
        return (
            f"calls the unknown operator {missing[1]}. Name the code that defines it with --import."
        )
    if missing := re.search(r"Deserializing (\S+) in pytree is not registered", text):
        return f"uses the unknown type {missing[1]}. Name the module that defines it with --import."
    writer = _written_by(path)
    if writer not in (None, torch.__version__) or "version" in text.lower():
        return (
            f"the archive is from {f'torch {writer}' if writer else 'another torch'} and in a "
            f"format that this torch does not support ({brief(error)}). {_EXPORT_AGAIN}"
        )
    return f"the archive cannot be loaded ({brief(error)}). {_EXPORT_AGAIN}"


def _written_by(path: Path) -> str | None:
    with zipfile.ZipFile(path) as zipped:
        name = next(x for x in zipped.namelist() if re.search(r"(^|/)models/.*\.json$", x))
        found = re.search(rb'"torch_version":\s*"([\w.+]+)"', zipped.read(name))
    return found[1].decode() if found else None
