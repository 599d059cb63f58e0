"""The containers' health check: exit 0 if the service on this machine is ready."""

import http.client
import os
import sys

from bplat.serve.settings import Settings, parse_port

if __name__ == "__main__":
    port = parse_port(os.environ.get("BPLAT_PORT") or str(Settings.port))
    connection = http.client.HTTPConnection("localhost", port, timeout=4)
    try:
        connection.request("GET", "/v2/health/ready")
        sys.exit(connection.getresponse().status != 200)
    except OSError as error:
        sys.exit(f"not ready: {error}")
