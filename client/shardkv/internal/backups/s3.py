"""A path in an S3 bucket. boto3 finds the credentials, the region and the endpoint, and retries."""

import base64
import hashlib
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from urllib.parse import urlsplit

import boto3
from botocore import exceptions as aws
from botocore.config import Config

from shardkv.internal.backups.workers import PIECES_IN_FLIGHT_MAX
from shardkv_proto.errors import Denied, Error, InvalidRequest, NotFound, Unavailable

CONNECT_WITHIN_S = 10
READ_ATTEMPTS = 3  # boto3 does not retry an answer that breaks off after its headers.

_BROKEN_OFF = (aws.IncompleteReadError, aws.ResponseStreamingError, aws.ReadTimeoutError)
_BAD_CREDENTIALS = {"AuthorizationHeaderMalformed", "ExpiredToken", "InvalidToken"}  # Status 400.


class Bucket:
    def __init__(self, bucket_and_path: str) -> None:
        self._bucket, self._prefix = _parse(bucket_and_path)
        config = Config(
            connect_timeout=CONNECT_WITHIN_S,
            max_pool_connections=PIECES_IN_FLIGHT_MAX + 1,
            # Many servers other than Amazon's lack the newer checksums. All have Content-MD5.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self._server = "S3"
        try:
            with self._translated("open"):
                self._client = boto3.Session().client("s3", config=config)
            self._server = urlsplit(self._client.meta.endpoint_url).netloc.rpartition("@")[2]
        except ValueError:  # Its text may hold a password.
            raise InvalidRequest(
                "an AWS setting is malformed; AWS_ENDPOINT_URL is like https://s3.example.com:9000"
            ) from None

    def where(self, name: str = "") -> str:
        return f"s3://{self._bucket}/{self._prefix}{name}".removesuffix("/")

    def exists(self) -> bool:
        return bool(self.names(1))

    def names(self, most: int) -> list[str]:
        """Consoles show an empty folder as an object of the folder's name, which does not count."""
        with self._translated("list"):
            found = self._client.list_objects_v2(
                Bucket=self._bucket, Prefix=self._prefix, MaxKeys=most + 1
            )
        names = [each["Key"].removeprefix(self._prefix) for each in found.get("Contents", ())]
        return list(filter(None, names))[:most]

    def read(self, name: str, offset: int, size: int) -> bytes | None:
        with self._translated("read", name):
            for _ in range(READ_ATTEMPTS - 1):
                try:
                    return self._read(name, offset, size)
                except _BROKEN_OFF:
                    continue
            return self._read(name, offset, size)

    def _read(self, name: str, offset: int, size: int) -> bytes | None:
        span = f"bytes={offset}-{offset + size - 1}"
        try:
            found = self._client.get_object(
                Bucket=self._bucket, Key=self._prefix + name, Range=span
            )
        except aws.ClientError as error:
            code = error.response["Error"].get("Code")
            if code not in ("NoSuchKey", "InvalidRange"):
                raise
            return None if code == "NoSuchKey" else b""
        return bytes(found["Body"].read())

    def write(self, name: str, data: bytes) -> None:
        md5 = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        with self._translated("write", name):
            self._client.put_object(
                Bucket=self._bucket, Key=self._prefix + name, Body=data, ContentMD5=md5
            )

    def delete(self, name: str) -> None:
        with self._translated("delete", name):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _translated(self, verb: str, name: str = "") -> Iterator[None]:
        """No error is chained, and no HTTP error quoted: they may show a request's headers."""
        failed = f"cannot {verb} {self.where(name)}"
        try:
            yield
        except aws.ClientError as error:
            raise self._refusal(failed, error) from None
        except aws.NoCredentialsError:
            raise Denied(
                f"{failed}: there are no AWS credentials; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            ) from None
        except (
            aws.PartialCredentialsError,
            aws.CredentialRetrievalError,
            aws.TokenRetrievalError,
            aws.SSOError,
        ) as error:
            raise Denied(f"{failed}: {error}") from None
        except aws.SSLError:
            raise Unavailable(
                f"{failed}: TLS failed with {self._server}; check http or https in "
                "AWS_ENDPOINT_URL, and name any private authority in AWS_CA_BUNDLE"
            ) from None
        except aws.ConnectionError:
            raise Unavailable(f"{failed}: there is no connection to {self._server}") from None
        except (aws.ConnectionClosedError, *_BROKEN_OFF):
            raise Unavailable(f"{failed}: {self._server} stopped answering") from None
        except aws.HTTPClientError:
            raise InvalidRequest(
                f"{failed}: the request could not be sent; look for a line break or another odd "
                "character in the AWS credentials"
            ) from None
        except aws.BotoCoreError as error:  # Such as a profile that does not exist.
            raise InvalidRequest(f"{failed}: {error}") from None

    def _refusal(self, failed: str, error: aws.ClientError) -> Error:
        said, status = error.response["Error"], error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = said.get("Code")
        if code == "NoSuchBucket":
            return NotFound(f"there is no bucket {self._bucket!r} at {self._server}")
        message = f"{failed}: {self._server} answered {code}: {said.get('Message')}"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or code in _BAD_CREDENTIALS:
            return Denied(message)
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
            return Unavailable(message)
        return InvalidRequest(message)


def _parse(bucket_and_path: str) -> tuple[str, str]:
    """The bucket, and the start of its keys. As in Amazon's tools, nothing is percent-decoded."""
    bucket, _, path = bucket_and_path.partition("/")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", bucket):  # Unquoted: it may be a secret.
        raise InvalidRequest(
            "write s3://BUCKET/PATH, with only the bucket's name: the server goes in "
            "AWS_ENDPOINT_URL, and the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if not (path := path.strip("/")):
        return bucket, ""
    # Servers and tools that copy to a folder each make something else of these.
    if {"", ".", ".."} & set(path.split("/")):
        raise InvalidRequest("a path in a bucket cannot have //, or . or .. between its slashes")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in path):
        raise InvalidRequest("a path in a bucket is UTF-8 text, with no control characters")
    return bucket, f"{path}/"
