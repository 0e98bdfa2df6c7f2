"""What every config section has in common."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Immutable, and strict about its keys. Each field's docstring is its documentation."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )
