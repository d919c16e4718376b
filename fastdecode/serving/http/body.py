"""Parses a JSON request body, and turns what is wrong with it into an error that names the field."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from fastdecode.serving.http.errors import ApiError


class StrictModel(BaseModel):
    """A null value is equivalent to an omitted field."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_ineffective_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return cls.get_effective_fields({name: value for name, value in fields.items() if value is not None})

    @classmethod
    def get_effective_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Without those that cannot change the result."""
        return fields


class RequestBody(StrictModel):
    prompt_field: ClassVar[str]  # an error that names no field is attributed to this one

    model: str | None = None

    def get_prompt_field(self) -> str:
        return self.prompt_field

    @classmethod
    def parse_body(cls, body: bytes) -> Self:
        try:
            fields = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
        if not isinstance(fields, dict):
            raise ApiError(400, f"The body must be a JSON object, got a {type(fields).__name__}.", code="invalid_json")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _convert_validation_error(error.errors()[0]) from None


def _convert_validation_error(error: Any) -> ApiError:
    param = str(error["loc"][0])
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])[1:]
    if error["type"] == "extra_forbidden":
        return ApiError(400, f"{path} is not supported by this server. Omit it.", param, "unsupported_parameter")
    if error["type"] == "missing":
        return ApiError(400, f"{path} is required.", param, "missing_required_parameter")
    message = f"{path}: {error['msg'].removeprefix('Value error, ')}, got {error['input']!r:.80}."
    return ApiError(400, message, param, "invalid_type" if error["type"].endswith("_type") else "invalid_value")
