"""The pydantic base class of options, and of everything that is stored as TOML or JSON."""

from pydantic import BaseModel, ConfigDict


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown keys, NaN and infinity.

    A field's alias is its stored key. Both the name and the alias are accepted as input.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )
