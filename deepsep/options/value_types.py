"""Types of option values.

Arrays, tables and the classes of higher layers cannot be imported here. They are recognized by
class name, are passed on unchanged, and are ``Any`` to a type checker.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, SupportsFloat

from pydantic import AfterValidator
from pydantic_core import CoreSchema, core_schema

from deepsep.runtime.errors import InputError

MAX_NSIDE = 8192


@dataclass(frozen=True)
class Accepts:
    """Validate a value with `predicate`, without converting or copying it.

    `description` names the accepted types in error messages and in the documentation.
    """

    description: str
    predicate: Callable[[object], bool]

    def __get_pydantic_core_schema__(self, *_: object) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self._check_value)

    def _check_value(self, value: object) -> object:
        if not self.predicate(value):
            raise ValueError(f"expected {self.description}")
        return value


def _has_class(value: object, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(value).__mro__)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _is_band_source(value: object) -> bool:
    # The reader rejects a single path, with a message that shows the expected forms.
    return isinstance(value, Iterable | os.PathLike) or _has_class(value, "SkyMaps")


def _accept_path_or(description: str, *class_names: str) -> Accepts:
    return Accepts(description, lambda value: _is_path(value) or _has_class(value, *class_names))


def _accept_instances(description: str, *classes: type) -> Accepts:
    return Accepts(description, lambda value: isinstance(value, classes))


def check_nside(nside: int) -> int:
    """Return `nside` if it is a power of two up to `MAX_NSIDE`, or raise `InputError`."""
    if not 1 <= nside <= MAX_NSIDE or nside & (nside - 1):
        raise InputError(f"nside must be a power of two up to {MAX_NSIDE}, got {nside}")
    return nside


Nside = Annotated[int, AfterValidator(check_nside)]
TargetComponent = Literal["cmb", "y"]
IlcName = Literal["ilc", "nilc"]

type PathLike = Annotated[str | os.PathLike[str], Accepts("path", _is_path)]
type PathList = Annotated[
    Sequence[str | os.PathLike[str]], Accepts("sequence of paths", _is_collection)
]
type NamedPatterns = Annotated[
    Mapping[str, str | os.PathLike[str]], _accept_instances("mapping of str to path", Mapping)
]
type Names = Annotated[str | Sequence[str], _accept_instances("str or sequence of str", Iterable)]
type Multipoles = Annotated[Sequence[int], Accepts("sequence of int", _is_collection)]
type StrPerBand = Annotated[
    str | Mapping[str, str], _accept_instances("str or mapping of band to str", str, Mapping)
]
type FloatPerBand = Annotated[
    float | Mapping[str, float],
    _accept_instances("float or mapping of band to float", SupportsFloat, Mapping),
]

type MapSource = Annotated[
    Any, _accept_path_or("path, ndarray or Separation", "ndarray", "Separation")
]
type BandSources = Annotated[
    Any, Accepts("mapping of band to path or ndarray, list of paths or SkyMaps", _is_band_source)
]
type MapOrBandSources = Annotated[
    Any,
    Accepts(
        "path, ndarray, Separation or band maps",
        lambda value: _is_band_source(value) or _has_class(value, "Separation"),
    ),
]
type ModelSource = Annotated[Any, _accept_path_or("name, path or Model", "Model")]
type InstrumentSource = Annotated[Any, _accept_path_or("name, path or Instrument", "Instrument")]
type CatalogSource = Annotated[Any, _accept_path_or("path or Table", "Table")]
type Wcs = Annotated[Any, Accepts("WCS", lambda value: hasattr(value, "pixel_to_world_values"))]
type IlcOrCallable = Annotated[
    IlcName | Callable[..., Any],
    Accepts(
        "'ilc', 'nilc' or callable",
        lambda value: callable(value) or (isinstance(value, str) and value in ("ilc", "nilc")),
    ),
]
