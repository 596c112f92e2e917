"""The saved model file: lossless, strict JSON with a version and a checksum, written atomically."""

import base64
import hashlib
import json
import math
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from olsformula.array_types import BoolArray, FloatArray
from olsformula.data.dataset import ArgumentKey
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError
from olsformula.serialization.migrations import MIGRATIONS
from olsformula.serialization.reader import deserialize_fit
from olsformula.serialization.writer import serialize_fit

_FLOAT64 = np.dtype("<f8")
FORMAT_NAME = "olsformula"
FORMAT_VERSION = 3
type FilePath = str | os.PathLike[str]
_MALFORMED_FILE_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


def to_json(value: Any) -> Any:
    """Convert `value` to JSON types, tagging matrices, non-finite floats and arguments."""
    match value:
        case np.ndarray() if value.ndim == 2:  # decimal text takes seconds per million entries
            tag = _select_matrix_tag(value)
            entries = value if tag == "$matrix" else value[_build_upper_mask(value.shape)]
            encoded = base64.b64encode(entries.astype(_FLOAT64).tobytes()).decode()
            return {tag: encoded, "shape": list(value.shape)}
        case np.ndarray() | np.generic():
            return to_json(value.tolist())
        case float() if not math.isfinite(value):
            return {"$float": str(value)}
        case ArgumentKey():
            return {"$argument": value.option, "position": value.position}
        case Mapping():
            return {key: to_json(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(to_json, value))
    return value


def from_json(value: Any) -> Any:
    """Invert `to_json`. Lists become tuples, the type of a design's constants."""
    match value:
        case list():
            return tuple(item if type(item) is float else from_json(item) for item in value)
        case {"$float": "nan" | "inf" | "-inf" as name}:
            return float(name)
        case {"$argument": str(option), "position": int(position)}:
            return ArgumentKey(option, position)
        case {"$matrix": str(encoded), "shape": shape}:
            return _decode_floats(encoded).reshape(shape)
        case {"$triangle": str(encoded), "shape": shape}:
            return _unpack_upper_triangle(_decode_floats(encoded), shape)
        case {"$symmetric": str(encoded), "shape": shape}:
            upper_triangle = _unpack_upper_triangle(_decode_floats(encoded), shape)
            return upper_triangle + np.triu(upper_triangle, 1).T
        case dict():
            return {key: from_json(item) for key, item in value.items()}
    return value


def _select_matrix_tag(matrix: FloatArray) -> str:
    """Return the tag of the most compact encoding of `matrix`."""
    if not np.tril(matrix, -1).any():
        return "$triangle"
    return "$symmetric" if np.array_equal(matrix, matrix.T) else "$matrix"


def _build_upper_mask(shape: tuple[int, ...]) -> BoolArray:
    """Build the mask of the entries on and above the diagonal of a matrix of ``shape``."""
    return ~np.tri(shape[0], shape[1], -1, dtype=bool)


def _decode_floats(encoded: str) -> FloatArray:
    """Decode base64 text to little-endian float64 values."""
    return np.frombuffer(base64.b64decode(encoded), _FLOAT64)


def _unpack_upper_triangle(entries: FloatArray, shape: tuple[int, int]) -> FloatArray:
    """Build an upper triangular matrix of `shape` from its row-major `entries`.

    Raise ValueError before allocating if `shape` is too large for `entries`.
    """
    if math.prod(shape) > 2 * len(entries) + max(shape) * (max(shape) - min(shape)):
        raise ValueError("a matrix has too few entries")
    matrix = np.zeros(shape)
    matrix[_build_upper_mask(shape)] = entries
    return matrix


def save_fit(fit: FitResult, path: FilePath, fixed_effects: bool = False) -> None:
    """Write `fit` to `path`, including the absorbed levels if `fixed_effects`."""
    model = to_json(serialize_fit(fit, fixed_effects))
    document = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "sha256": _compute_checksum(model),
        "model": model,
    }
    _write_atomically(Path(path).resolve(), json.dumps(document, allow_nan=False) + "\n")


def load_fit(path: FilePath, env: Mapping[str, Any]) -> FitResult:
    """Read a fit from `path`. `env` supplies the formula's user-defined functions."""
    content = Path(path).read_bytes()
    try:
        return deserialize_fit(_decode_document(json.loads(content)), env)
    except OlsFormulaError as error:
        raise OlsFormulaError(f"Cannot load {path}: {error}") from None
    except _MALFORMED_FILE_ERRORS as error:
        raise OlsFormulaError(
            f"Cannot load {path}: it is damaged, or not a saved model "
            f"({type(error).__name__}: {error}). Restore the file, or save the model again."
        ) from error


def _decode_document(document: Any) -> Any:
    """Verify the format, version and checksum of `document`, and return its model."""
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise OlsFormulaError("it is not a saved model. Give a file that save() wrote.")
    version = document["version"]
    if version > FORMAT_VERSION:
        raise OlsFormulaError(
            f"it has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade olsformula."
        )
    if version not in (*MIGRATIONS, FORMAT_VERSION):
        raise ValueError(f"there is no version {version}")
    if document["sha256"] != _compute_checksum(document["model"]):
        raise ValueError("the contents do not match the checksum")
    model = from_json(document["model"])
    for source_version in range(version, FORMAT_VERSION):
        model = MIGRATIONS[source_version](model)
    return model


def _compute_checksum(model: Any) -> str:
    """Return the SHA-256 digest of the canonical JSON of `model`."""
    canonical_json = json.dumps(model, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical_json.encode()).hexdigest()


def _write_atomically(path: Path, text: str) -> None:
    """Write `text` to a temporary file, and rename it to `path`."""
    # The tempfile module would create owner-only files, ignoring the umask.
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("x", encoding="ascii") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)
