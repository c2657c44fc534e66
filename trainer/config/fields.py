"""Value types and the base class that every section of the config shares."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _parse_yaml_infinity(value: Any) -> Any:
    return math.inf if isinstance(value, str) and value.lower() == ".inf" else value


Integer = Annotated[int, BeforeValidator(_reject_boolean), Field(lt=2**63)]
Number = Annotated[float, BeforeValidator(_reject_boolean), Field(allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=1)]
Natural = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Decay = Annotated[Number, Field(ge=0, lt=1)]
Limit = Annotated[
    float, Field(gt=0), BeforeValidator(_reject_boolean), BeforeValidator(_parse_yaml_infinity)
]
Text = Annotated[str, Field(min_length=1)]


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, ser_json_inf_nan="strings"
    )
