"""Plain HTTP requests to a member of a test's own cluster."""

import http.client
import json
import ssl
from typing import NamedTuple
from urllib.parse import urlsplit


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str


class Site:
    def __init__(self, url, ca=None):
        self.url = url
        self.address = urlsplit(url).netloc
        self._tls = ca and ssl.create_default_context(cafile=ca)

    def request(self, path, body=None, token=None, **headers):
        if self._tls:
            connection = http.client.HTTPSConnection(self.address, context=self._tls)
        else:
            connection = http.client.HTTPConnection(self.address)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        try:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def post(self, command, **options):
        return self.request("/api", json.dumps(command), Content_Type="application/json", **options)
