"""DynamoDB's errors: a type, a message, an HTTP status, and sometimes more fields."""

from typing import Any

from shardkv_proto import errors

_SERVICE = "com.amazonaws.dynamodb.v20120810"
_NAMESPACES = {
    "ValidationException": "com.amazon.coral.validate",
    "SerializationException": "com.amazon.coral.service",
    "UnknownOperationException": "com.amazon.coral.service",
    "AccessDeniedException": "com.amazon.coral.service",
    "IncompleteSignatureException": "com.amazon.coral.service",
    "InvalidSignatureException": "com.amazon.coral.service",
    "MissingAuthenticationTokenException": "com.amazon.coral.service",
    "UnrecognizedClientException": "com.amazon.coral.service",
}
# The service's model spells the field so for these, and some SDKs heed its case.
_CAPITALIZED = {
    "AccessDeniedException",
    "IdempotentParameterMismatchException",
    "SerializationException",
    "TransactionCanceledException",
    "TransactionInProgressException",
}
_MESSAGE_CHARACTERS_MAX = 8_000  # It may quote a request.

NOT_FOUND = "Requested resource not found"
TOO_DEEP = "Nesting Levels have exceeded supported limits"
TOO_PRECISE = "Attempting to store more than 38 significant digits in a Number"
OVERFLOW = (
    "Number overflow. Attempting to store a number with magnitude larger than supported range"
)
UNDERFLOW = (
    "Number underflow. Attempting to store a number with magnitude smaller than supported range"
)

_UNSUPPORTED_TYPE = (
    "The update expression attempted to update the secondary index key to unsupported type"
)
EMPTY_INDEX_KEY = (
    "One or more parameter values are not valid. The update expression attempted to update a "
    "secondary index key to a value that is not supported. The AttributeValue for a key attribute "
    "cannot contain an empty {} value."
)
# By the code of an `InvalidRequest`. A put is checked before it is sent, so these are of updates.
_REFUSALS = {
    "missing": "The provided expression refers to an attribute that does not exist in the item",
    "wrong_type": "An operand in the update expression has an incorrect data type",
    "no_parent": "The document path provided in the update expression is invalid for update",
    "out_of_range": TOO_PRECISE,
    "overflow": OVERFLOW,
    "underflow": UNDERFLOW,
    "too_deep": TOO_DEEP,
    "item_size": "Item size to update has exceeded the maximum allowed size",
    "index_type": _UNSUPPORTED_TYPE,
    "null_key": _UNSUPPORTED_TYPE,
    "empty_key": EMPTY_INDEX_KEY.format("string"),
}


class ApiError(Exception):
    def __init__(self, kind: str, message: str, status: int = 400, **fields: Any) -> None:
        super().__init__(message[:_MESSAGE_CHARACTERS_MAX])
        self.kind, self.status, self.fields = kind, status, fields

    @property
    def body(self) -> dict[str, Any]:
        """To be sent as JSON."""
        return {
            "__type": f"{_NAMESPACES.get(self.kind, _SERVICE)}#{self.kind}",
            "Message" if self.kind in _CAPITALIZED else "message": str(self),
            **self.fields,
        }


class KeyMismatch(ApiError):
    """A key that is not of its table's shape. A transaction gives it as a reason."""

    def __init__(self, message: str = "The provided key element does not match the schema") -> None:
        super().__init__("ValidationException", message)


def invalid(message: str) -> ApiError:
    return ApiError("ValidationException", message)


def invalid_parameter(message: str) -> ApiError:
    return invalid(f"One or more parameter values were invalid: {message}")


def malformed(message: str) -> ApiError:
    return ApiError("SerializationException", message)


def not_found(detail: str = "") -> ApiError:
    return ApiError("ResourceNotFoundException", f"{NOT_FOUND}: {detail}" if detail else NOT_FOUND)


def limit_exceeded(message: str) -> ApiError:
    return ApiError("LimitExceededException", message)


def not_served(what: str) -> ApiError:
    return invalid(f"shardkv does not support {what}")


def translated(error: errors.Error) -> ApiError:
    """For whatever an operation has no better words for."""
    match error:
        case errors.InvalidRequest(code="key_size"):
            return not_served(f"keys of this length: {error}")
        case errors.InvalidRequest():
            return invalid(_REFUSALS.get(error.code) or str(error))
        case errors.NotFound():
            return not_found()
        case errors.ConditionFailed(code=errors.TAKEN):  # By a unique index of another API's.
            return ApiError("ConditionalCheckFailedException", str(error))
        case errors.Conflict():
            return ApiError("TransactionConflictException", str(error))
        case errors.ConditionFailed():
            return ApiError("ResourceInUseException", str(error))
        case errors.Denied():
            return ApiError("AccessDeniedException", str(error))
        case errors.Unavailable():
            return ApiError("ServiceUnavailable", str(error), 503)
    return ApiError("InternalServerError", str(error), 500)
