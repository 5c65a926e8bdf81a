"""Prints all that the Jobs API at the given URL tells about its jobs."""

import sys

from ray.job_submission import JobSubmissionClient

print(JobSubmissionClient(sys.argv[1]).list_jobs())
