"""The transport between a coordinator and its sites, which uses Flower only to carry bytes.

A message goes from `federate run` through a local socket (`ipc.py`) to an app in Flower's SuperLink, through
`proxy.py` to a site's SuperNode, and through another local socket to `federate join`. The two apps are in
`gluetune.sites.relay`.

Import this package before `flwr`, which reads the environment variables below as it loads.
"""

import os

OFFLINE_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
os.environ.update(OFFLINE_ENVIRONMENT)
