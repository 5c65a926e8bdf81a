import pytest
from support.gcs import gcs  # noqa: F401
from support.hub import hub  # noqa: F401
from support.s3 import s3, s3_server  # noqa: F401


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
