"""Moments of the past, as people write them: a time, so long ago, or a version."""

import re
import reprlib
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

import click

from shardkv_cli.values import as_text
from shardkv_proto.encoding.expiry import ttl_ms_of
from shardkv_proto.encoding.text import parse_text
from shardkv_proto.errors import InvalidRequest

Moment: TypeAlias = datetime | timedelta | int  # A timedelta counts back by the cluster's clock.

_VERSION = re.compile(r"[0-9]{16,18}")  # A shorter number is a slip, such as 5 for 5m.
_FORMS = "an ISO 8601 time such as 2024-05-31T09:00:00Z, 5m for five minutes ago, or a version"


def parse_moment(text: str) -> Moment:
    text = text.strip()
    if _VERSION.fullmatch(text):
        return int(text)
    with suppress(InvalidRequest):
        if (ms := ttl_ms_of(text.removesuffix(" ago").removeprefix("-"))) > 0:
            return timedelta(milliseconds=ms)
    with suppress(InvalidRequest):
        moment: datetime = parse_text("timestamp", text)
        return moment
    raise InvalidRequest(f"{reprlib.repr(text)} is not a time: give {_FORMS}")


at_option = click.option(
    "--at",
    metavar="TIME",
    callback=lambda ctx, param, text: None if text is None else parse_moment(text),
    help="As it was then: ISO 8601 (UTC unless it says), 5m for five minutes ago, or a version.",
)


def parse_expiry_text(text: Any) -> Any:
    """An ISO 8601 time becomes a datetime. A length, such as 90d, is for the client to read."""
    is_time = isinstance(text, str) and re.match(r"[0-9]{4}-", text)
    return parse_text("timestamp", text) if is_time else text


def parse_expiry(ttl: Any) -> Any:
    """A write's `ttl`."""
    ttl = parse_expiry_text(ttl)
    if isinstance(ttl, datetime) and ttl <= datetime.now(UTC):
        raise InvalidRequest(f"{as_text(ttl)} has passed, so the row would be lost at once")
    return ttl
