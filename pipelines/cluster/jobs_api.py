"""The client of the Ray Jobs API. Importing this module imports Ray."""

import os
from typing import Any

from ray.job_submission import JobSubmissionClient

from pipelines.cluster.base import ADDRESS_VARIABLES

REQUEST_TIMEOUT_SECONDS = 30


class JobsApiClient(JobSubmissionClient):
    """Ray's client, except that `address` overrides the environment and every request has a timeout.

    Args:
        address: The URL of the Jobs API.
    """

    def __init__(self, address: str) -> None:
        overrides = {name: os.environ.pop(name) for name in ADDRESS_VARIABLES if name in os.environ}
        try:
            super().__init__(address)
        finally:
            os.environ |= overrides

    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        options.setdefault("timeout", REQUEST_TIMEOUT_SECONDS)
        return super()._do_request(method, endpoint, **options)
