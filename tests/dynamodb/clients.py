"""boto3 on loopback, with none of the settings of whoever runs the tests."""

from functools import cache

import boto3
import botocore.session
from botocore.config import Config

DUMMY = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}


@cache
def _session():
    core = botocore.session.Session({"profile": (None, [], None, None)})
    for name in ("config_file", "credentials_file"):
        core.set_config_variable(name, "/dev/null")
    return boto3.Session(botocore_session=core, region_name="us-east-1", **DUMMY)


def client_of(url, service="dynamodb", *, validate=True, **options):
    """It makes one attempt at each call, so that no failure is hidden."""
    config = Config(
        retries={"total_max_attempts": 1},
        parameter_validation=validate,
        proxies={},
        defaults_mode="legacy",
    )
    return _session().client(service, endpoint_url=url, config=config, **DUMMY | options)
