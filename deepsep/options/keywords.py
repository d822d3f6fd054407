"""The decorator that turns an options class into the signature of a public function."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Protocol, overload

from deepsep.options.base import ConfigOverrides, Options, OptionSpec
from deepsep.options.documentation import insert_parameters_section

if TYPE_CHECKING:
    from deepsep.options.external import FetchOptions


class PublicFunction[**Keywords, Result](Protocol):
    """A function with the keywords of an options class, after one positional argument."""

    __name__: str

    def __call__(
        self, first: Any = ..., /, *args: Keywords.args, **kwargs: Keywords.kwargs
    ) -> Result: ...


class _TypedDecorator[**Keywords, Validated](Protocol):
    def __call__[Result](
        self, function: Callable[[Validated], Result], /
    ) -> PublicFunction[Keywords, Result]: ...


class _UntypedDecorator[Validated](Protocol):
    """For signatures that a ParamSpec cannot express: configuration keys, variadic arguments."""

    def __call__[Result](
        self, function: Callable[[Validated], Result], /
    ) -> Callable[..., Result]: ...


@overload
def accept_options[Validated: ConfigOverrides | FetchOptions](
    options_class: type[Validated],
) -> _UntypedDecorator[Validated]: ...
@overload
def accept_options[**Keywords, Validated: Options](
    options_class: Callable[Keywords, Validated],
) -> _TypedDecorator[Keywords, Validated]: ...
def accept_options(options_class: Any) -> Any:
    """Decorate ``function(options)`` so that it takes the fields of `options_class` as arguments.

    The result has a parameter for each option, visible to ``inspect.signature`` and ``help``, and
    a generated Parameters section in its docstring. It raises `InputError` for an unknown keyword
    or an invalid value, and treats None as an omitted argument.
    """

    def decorate(function: Callable[[Any], Any]) -> Callable[..., Any]:
        specs = options_class.list_specs()
        original = inspect.signature(function, annotation_format=Format.FORWARDREF)
        signature = original.replace(
            parameters=[_build_parameter(spec, options_class) for spec in specs]
        )

        @functools.wraps(function)
        def call_with_options(*args: Any, **kwargs: Any) -> Any:
            options_class.check_keywords(kwargs, function.__name__)
            arguments = signature.bind(*args, **kwargs).arguments
            return function(options_class.from_keywords(arguments))

        call_with_options.__signature__ = signature  # type: ignore[attr-defined]
        call_with_options.__annotations__ = {
            **{name: parameter.annotation for name, parameter in signature.parameters.items()},
            "return": signature.return_annotation,
        }
        call_with_options.__doc__ = insert_parameters_section(function.__doc__ or "", specs)
        return call_with_options

    return decorate


def _build_parameter(spec: OptionSpec, options_class: type[Options]) -> Parameter:
    field, is_positional = spec.field, spec.keyword == options_class.positional_keyword
    annotation: Any = field.annotation
    if is_positional and options_class.is_variadic:
        element_type = annotation.__args__[0]
        return Parameter(spec.keyword, Parameter.VAR_POSITIONAL, annotation=element_type)
    default = Parameter.empty if field.is_required() else field.default
    if spec.presets:  # the configuration file or the preset supplies the value
        default, annotation = None, annotation | None
    kind = Parameter.POSITIONAL_OR_KEYWORD if is_positional else Parameter.KEYWORD_ONLY
    return Parameter(spec.keyword, kind, default=default, annotation=annotation)
