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


def invalid(message: str) -> ApiError:
    return ApiError("ValidationException", message)


def invalid_parameter(message: str) -> ApiError:
    return invalid(f"One or more parameter values were invalid: {message}")


def malformed(message: str) -> ApiError:
    return ApiError("SerializationException", message)


def not_found(detail: str = "") -> ApiError:
    return ApiError("ResourceNotFoundException", f"{NOT_FOUND}: {detail}" if detail else NOT_FOUND)


def not_served(what: str) -> ApiError:
    return invalid(f"shardkv does not support {what}")


def translated(error: errors.Error) -> ApiError:
    """For whatever an operation has no better words for."""
    match error:
        case errors.InvalidRequest():
            return invalid(str(error))
        case errors.NotFound():
            return not_found()
        case errors.ConditionFailed():
            return ApiError("ResourceInUseException", str(error))
        case errors.Denied():
            return ApiError("AccessDeniedException", str(error))
        case errors.Unavailable():
            return ApiError("ServiceUnavailable", str(error), 503)
    return ApiError("InternalServerError", str(error), 500)
