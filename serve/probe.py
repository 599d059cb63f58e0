"""The containers' health check: exit 0 if the service on this machine is ready."""

import http.client
import os
import sys

from bplat.serve.platforms import choose_ports

if __name__ == "__main__":
    port, _ = choose_ports(os.environ.get("BPLAT_PORT"), None, bool(os.environ.get("BPLAT_MODEL")))
    connection = http.client.HTTPConnection("localhost", port, timeout=4)
    try:
        connection.request("GET", "/v2/health/ready")
        sys.exit(connection.getresponse().status != 200)
    except OSError as error:
        sys.exit(f"not ready: {error}")
