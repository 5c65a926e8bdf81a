"""Hands a job to Ray's Jobs API."""

import logging
import os
from typing import Any

from grug.errors import ConfigError, LaunchError
from grug.rundir.jobs_api import JobsApi


def start_job(
    api: JobsApi, job_id: str, entrypoint: str, runtime_env: dict[str, Any], metadata: dict[str, str]
) -> None:
    try:
        from ray.job_submission import JobSubmissionClient
    except ImportError:
        raise LaunchError("grug submit needs Ray. Install 'ray[default]'.") from None

    for name in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Ray lets these override the address that it is given.
    hidden = {name: os.environ.pop(name) for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS") if name in os.environ}
    try:
        client = JobSubmissionClient(api.url, headers=dict(api.headers))
        client.submit_job(entrypoint=entrypoint, submission_id=job_id, runtime_env=runtime_env, metadata=metadata)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"Ray refuses cluster.runtime_env: {error}") from None
    except Exception as error:
        if "already exists" in str(error):
            raise LaunchError(f"this run was submitted a moment ago, as the Ray job {job_id}.") from None
        raise LaunchError(f"{api.url} did not take the job: {str(error).strip().splitlines()[-1]}") from None
    finally:
        os.environ.update(hidden)
