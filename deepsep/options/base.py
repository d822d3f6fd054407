"""The base class of all options, and the description of one option that the generators share."""

import annotationlib
import difflib
import reprlib
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Any, ClassVar, Self, get_args, get_origin

from pydantic import ConfigDict, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from deepsep.options.flags import Argument, Flag
from deepsep.runtime.errors import InputError
from deepsep.runtime.frozen_model import FrozenModel

# The default of a required positional argument. Pydantic treats it as no default, whereas type
# checkers do not require the keyword as well.
REQUIRED: Any = ...

_TRAILING_KEYWORDS = ("shard", "progress")

_BOUND_PHRASES = {"ge": "at least", "gt": "greater than", "le": "at most", "lt": "less than"}
_BOUND_ERROR_TYPES = {"greater_than_equal", "greater_than", "less_than_equal", "less_than"}

# The flags whose keyword does not start with the flag's name.
_KEYWORD_BY_FLAG = {"quiet": "progress", "format": "file_format"}


@dataclass(frozen=True)
class OptionSpec:
    """One option of a command.

    Attributes
    ----------
    keyword
        The Python keyword: the field's alias, or else its name.
    field
        The declaration.
    flag
        The command-line form, if the command has one.
    presets
        For a configuration key, its value in each preset; otherwise empty.
    """

    keyword: str
    field: FieldInfo
    flag: Flag | None
    presets: dict[str, Any]

    @property
    def flag_name(self) -> str | None:
        """The flag with its dashes, or the placeholder of a positional argument."""
        if self.flag is None:
            return None
        if isinstance(self.flag, Argument):
            return self.flag.metavar
        return self.flag.name or "--" + self.keyword.replace("_", "-")

    @property
    def label(self) -> str:
        """The name in error messages: the flag, and the keyword if it is spelled differently."""
        if self.flag is None or isinstance(self.flag, Argument):
            return self.keyword
        is_same = self.flag_name == f"--{self.keyword}"
        return f"--{self.keyword}" if is_same else f"{self.flag_name} ({self.keyword})"

    @property
    def value_types(self) -> tuple[Any, ...]:
        """The members of the field's type, without None."""
        annotation = self.field.annotation
        members = get_args(annotation) if get_origin(annotation) is UnionType else (annotation,)
        return tuple(member for member in members if member is not NoneType)

    @property
    def is_negatable(self) -> bool:
        """Whether the flag is a boolean with a ``--no-`` form."""
        is_named = self.flag is not None and self.flag.name is not None
        return self.value_types == (bool,) and self.field.default is not False and not is_named

    @property
    def range_text(self) -> str:
        """The numerical bounds in words, or an empty string."""
        bounds = {
            name: getattr(constraint, name)
            for name in _BOUND_PHRASES
            for constraint in self.field.metadata
            if hasattr(constraint, name)
        }
        if bounds.keys() == {"ge", "le"}:
            return f"from {bounds['ge']} to {bounds['le']}"
        return " and ".join(f"{_BOUND_PHRASES[name]} {bound}" for name, bound in bounds.items())


class Options(FrozenModel):
    """A validated, immutable set of options.

    Attributes
    ----------
    positional_keyword
        The option that the public function also accepts as its first positional argument.
    is_variadic
        Whether that option collects all positional arguments.
    presets
        Named sets of values, if the class is a configuration.
    """

    # `--help` reads the fields only, and a command builds the validator of its own class alone.
    # An option with an alias is accepted under that public keyword only.
    model_config = ConfigDict(defer_build=True, validate_by_name=False)

    positional_keyword: ClassVar[str | None] = None
    is_variadic: ClassVar[bool] = False
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    @classmethod
    def list_specs(cls) -> list[OptionSpec]:
        """List the options in display order, with a subclass's before those of its bases."""
        names = dict.fromkeys(
            name
            for base in cls.__mro__
            if issubclass(base, Options)
            for name in annotationlib.get_annotations(base, format=annotationlib.Format.FORWARDREF)
            if name in cls.model_fields
        )
        ordered_names = sorted(names, key=lambda name: name != cls.positional_keyword)
        specs = [*map(cls._build_spec, ordered_names), *cls._list_config_specs()]
        return sorted(specs, key=lambda spec: spec.keyword in _TRAILING_KEYWORDS)

    @classmethod
    def _build_spec(cls, name: str) -> OptionSpec:
        field = cls.model_fields[name]
        flag = next((item for item in field.metadata if isinstance(item, Flag)), None)
        presets = {
            preset: ({"preset": preset} | values).get(name, field.default)
            for preset, values in cls.presets.items()
        }
        return OptionSpec(field.alias or name, field, flag, presets)

    @classmethod
    def _list_config_specs(cls) -> list[OptionSpec]:
        return []

    @classmethod
    def check_keywords(cls, keywords: dict[str, Any], function_name: str) -> None:
        """Raise `InputError` for an unknown keyword, and name the closest known one."""
        known_keywords = sorted(spec.keyword for spec in cls.list_specs())
        for keyword in keywords:
            if keyword not in known_keywords:
                suggestion = _suggest_keyword(keyword, known_keywords)
                raise InputError(f"{function_name} has no keyword {keyword!r}. {suggestion}")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Validate `keywords`, of which those with the value None count as omitted.

        Raises
        ------
        InputError
            If a value or a combination of values is invalid.
        """
        try:
            return cls(**{key: value for key, value in keywords.items() if value is not None})
        except ValidationError as error:
            specs = {spec.keyword: spec for spec in cls.list_specs()}
            messages = (_describe_error(details, specs) for details in error.errors())
            raise InputError(" ".join(messages)) from None

    def reject_options(self, reason: str, *names: str) -> None:
        """Raise `InputError` with `reason` if any of the fields `names` was given."""
        specs = map(self._build_spec, (name for name in names if self._is_given(name)))
        if flags := [spec.flag_name or spec.keyword for spec in specs]:
            raise InputError(f"{reason}. Drop {', '.join(flags)}.")

    def _is_given(self, name: str) -> bool:
        return name in self.model_fields_set and getattr(self, name) is not None


class ConfigOverrides(Options):
    """Options of a command that also accepts the keys of a configuration file as keywords.

    Those keywords are validated after they have been merged with the file and the preset.

    Attributes
    ----------
    config_classes
        The configurations whose keys are accepted. The first that has a key describes it.
    """

    model_config = ConfigDict(extra="allow")

    config_classes: ClassVar[tuple[type[Options], ...]] = ()

    @property
    def overrides(self) -> dict[str, Any]:
        """The configuration keys that were given as keywords or flags."""
        return dict(self.model_extra or {})

    @classmethod
    def has_flag(cls, key: str) -> bool:
        """Return whether this command exposes the flag of the configuration key `key`."""
        return True

    @classmethod
    def _list_config_specs(cls) -> list[OptionSpec]:
        specs: dict[str, OptionSpec] = {}
        for config_class in cls.config_classes:
            for key in config_class.model_fields:
                spec = config_class._build_spec(key)
                specs.setdefault(key, spec if cls.has_flag(key) else replace(spec, flag=None))
        return list(specs.values())


def _suggest_keyword(keyword: str, known_keywords: list[str]) -> str:
    stem = _KEYWORD_BY_FLAG.get(keyword, keyword)
    matches = [name for name in known_keywords if name.startswith(stem)]
    if matches := matches or difflib.get_close_matches(stem, known_keywords, 1):
        return f"Use {' or '.join(matches)}."
    return f"Its keywords are {', '.join(known_keywords)}."


def _describe_error(details: ErrorDetails, specs: dict[str, OptionSpec]) -> str:
    message = details["msg"].removeprefix("Value error, ")
    if not details["loc"]:  # an invalid combination, with a complete message
        return message
    spec, value = specs[str(details["loc"][0])], reprlib.repr(details["input"])
    if details["type"] == "missing":
        return f"{spec.label} is required."
    if details["type"] in _BOUND_ERROR_TYPES:
        return f"{spec.label} must be {spec.range_text}, got {value}."
    return f"Invalid {spec.label}: {message.replace('Input should be', 'expected')}, got {value}."
