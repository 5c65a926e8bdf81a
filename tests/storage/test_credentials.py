"""Each source of credentials, given only through `env`. A proxy stands in for the services that hand them out."""

import contextlib
import hashlib
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from support.gcs import gcs  # noqa: F401
from support.harness import PATIENCE
from support.proxy import Proxy
from support.s3 import DOMAIN, s3, s3_server  # noqa: F401

from grug.errors import StorageError
from grug.storage import open_store

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The load_credentials_from_file method")]

PROGRAMS = Path(__file__).parent / "programs"
LATER = "2999-01-01T00:00:00Z"


@contextlib.contextmanager
def issuer_beside(cloud):
    with contextlib.closing(Proxy(cloud.proxy.port)) as proxy:
        yield proxy, f"http://127.0.0.1:{proxy.port}"


@pytest.fixture
def aws(s3, tmp_path, monkeypatch):  # noqa: F811
    """An environment without credentials, and the keys that work. Those of this process are wrong."""
    env = s3.env | {"HOME": str(tmp_path)}
    del env["AWS_CONFIG_FILE"], env["AWS_SHARED_CREDENTIALS_FILE"]
    (tmp_path / ".aws").mkdir()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    return env, env.pop("AWS_ACCESS_KEY_ID"), env.pop("AWS_SECRET_ACCESS_KEY")


def works(cloud, env):
    """Returns the errors that were retried."""
    retried, before = [], random.getstate()
    store = open_store(cloud.url, env).patient(PATIENCE, retried.append)
    store.write("a", b"signed")
    assert (store.read("a"), random.getstate() == before) == (b"signed", True)
    return retried


def test_two_stores_in_one_process_keep_their_own_credentials(s3, aws):  # noqa: F811
    assert works(s3, s3.env) == []
    with pytest.raises(StorageError, match="Check AWS_ACCESS_KEY_ID") as raised:
        open_store(s3.url).read("a")
    assert not raised.value.passing


def test_a_profile_gives_keys_and_an_endpoint(s3, aws, tmp_path):  # noqa: F811
    env, key, secret = aws
    (tmp_path / ".aws/credentials").write_text(f"[team]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
    (tmp_path / ".aws/config").write_text(f"[profile team]\nendpoint_url={env.pop('AWS_ENDPOINT_URL')}\n")
    # Were the endpoint missed, the request would end at this proxy and not at AWS.
    assert works(s3, env | {"AWS_PROFILE": "team", "https_proxy": f"http://127.0.0.1:{s3.proxy.port}"}) == []


def test_a_failed_look_up_is_made_again(s3, aws, tmp_path):  # noqa: F811
    env, key, secret = aws
    command = f"{sys.executable} {PROGRAMS / 'credential_process.py'}"
    (tmp_path / ".aws/config").write_text(f"[default]\ncredential_process={command}\n")
    assert "sealed" in str(works(s3, env | {"KEY": key, "SECRET": secret, "FIRST": str(tmp_path / "first")})[0])


@pytest.mark.parametrize("source", ["instance", "container", "web identity", "role", "sso"])
def test_a_service_that_hands_out_credentials_is_asked_until_it_answers(s3, aws, tmp_path, source):  # noqa: F811
    env, key, secret = aws
    role, config = "arn:aws:iam::123456789012:role/trainer", tmp_path / ".aws/config"
    keys = {"AccessKeyId": key, "SecretAccessKey": secret, "Expiration": LATER}
    with issuer_beside(s3) as (issuer, url):
        busy = issuer.answer(503, "GET|POST", times=1)
        if source == "instance":
            env |= {"AWS_EC2_METADATA_DISABLED": "false", "AWS_EC2_METADATA_SERVICE_ENDPOINT": url}
            issuer.answer(200, path="api/token$|security-credentials/$", body="trainer")
        elif source == "container":
            env["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = url
        elif source == "sso":
            start = "https://sso.test/start"
            settings = {"start_url": start, "region": "us-east-1", "account_id": "123456789012", "role_name": "trainer"}
            config.write_text("[default]\n" + "".join(f"sso_{name}={value}\n" for name, value in settings.items()))
            (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
            token = json.dumps({"accessToken": "token", "expiresAt": LATER})
            (cache / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(token)
            env["AWS_ENDPOINT_URL_SSO"] = url
            given = {"accessKeyId": key, "secretAccessKey": secret, "sessionToken": "", "expiration": 32 * 10**12}
            issuer.answer(200, body=json.dumps({"roleCredentials": given}))
        else:
            env["AWS_ENDPOINT_URL_STS"] = url
            if source == "role":
                base = "[profile base]\naws_access_key_id=base\naws_secret_access_key=base\n"
                config.write_text(f"[default]\nrole_arn={role}\nsource_profile=base\n{base}")
            else:
                (tmp_path / "token").write_text("a token")
                env |= {"AWS_ROLE_ARN": role, "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token")}
            result = "AssumeRoleResult" if source == "role" else "AssumeRoleWithWebIdentityResult"
            fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items()) + "<SessionToken/>"
            issuer.answer(200, body=f"<R><{result}><Credentials>{fields}</Credentials></{result}></R>")
        issuer.answer(200, body=json.dumps(keys | {"Token": ""}))
        works(s3, env)
        assert busy.hits == 1


def test_a_look_up_that_hangs_does_not_hold_up_the_next(s3, aws, quick_stalls):  # noqa: F811
    env, key, secret = aws
    with issuer_beside(s3) as (issuer, url):
        issuer.slow_answer(1, times=1)
        issuer.answer(
            200, body=json.dumps({"AccessKeyId": key, "SecretAccessKey": secret, "Token": "", "Expiration": LATER})
        )
        assert "stalled" in str(works(s3, env | {"AWS_CONTAINER_CREDENTIALS_FULL_URI": url})[0])


def test_an_expired_token_is_looked_up_again(s3, aws, tmp_path):  # noqa: F811
    env, key, secret = aws

    def write_keys(key):
        (tmp_path / ".aws/credentials").write_text(
            f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}"
        )

    write_keys("expired")
    s3.proxy.answer(400, code="ExpiredToken", times=1)
    assert open_store(s3.url, env).patient(PATIENCE, lambda error: write_keys(key)).create("a", b"")


def test_a_service_gets_the_style_of_address_that_it_takes(s3, tmp_path):  # noqa: F811
    env = s3.env | {"AWS_ENDPOINT_URL": f"http://{DOMAIN}", "http_proxy": f"http://127.0.0.1:{s3.proxy.port}"}
    with s3.proxy.answer(400, path=f"^http://grug.{DOMAIN}/"):
        works(s3, env)

    s3.proxy.answer(400, path=f"^http://{DOMAIN}/", code="PathStyleRequestNotAllowed")
    with pytest.raises(StorageError, match=r"s3\.addressing_style virtual"):
        works(s3, env)
    (tmp_path / "config").write_text("[default]\ns3 =\n    addressing_style = virtual\n")
    store = open_store(s3.url, env | {"AWS_CONFIG_FILE": str(tmp_path / "config")})
    assert (store.create("b", b""), store.read("a"), store.list("")) == (True, b"signed", ["a", "b"])
    store.delete("")
    assert store.list("") == []


def tokens_sent(cloud):
    return [request.headers.get("authorization") for request in cloud.proxy.requests]


def give_token(issuer, token, times=None):
    issuer.answer(200, "GET|POST", "/token", times=times, body=json.dumps({"access_token": token, "expires_in": 3600}))


@pytest.mark.parametrize("place", ["key.json", "application_default_credentials.json"])
def test_a_service_accounts_key_gets_a_token_and_a_new_one_when_it_is_refused(gcs, tmp_path, place):  # noqa: F811
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with issuer_beside(gcs) as (issuer, url):
        account = {"type": "service_account", "client_email": "trainer@project.test", "token_uri": f"{url}/token"}
        (tmp_path / place).write_text(json.dumps(account | {"private_key": key.decode()}))
        env = gcs.env | {"CLOUDSDK_CONFIG": str(tmp_path)}
        if place == "key.json":
            env["GOOGLE_APPLICATION_CREDENTIALS"] = str(tmp_path / place)
        issuer.answer(503, "POST", times=1)
        give_token(issuer, "old", times=1)
        give_token(issuer, "new")
        issuer.answer(403)
        gcs.proxy.answer(401, "PUT", times=1)
        assert len(works(gcs, env)) == 2
    assert tokens_sent(gcs) == ["Bearer old"] * 2 + ["Bearer new"] * 3


@pytest.mark.parametrize("refusal", [401, 403])
def test_a_metadata_server_is_asked_directly_and_again_if_it_fails_at_first(gcs, refusal):  # noqa: F811
    with issuer_beside(gcs) as (issuer, _):
        issuer.answer(503, times=1)
        gcs.proxy.answer(refusal, times=1)
        give_token(issuer, "of the node")
        issuer.answer(200, "GET", "service-accounts", body=json.dumps({"email": "node@project.test", "scopes": []}))
        issuer.answer(403)
        # google-auth reads the server's address when it is imported.
        host = f"localhost:{issuer.port}"
        env = gcs.env | {"NO_GCE_CHECK": "", "GCE_METADATA_HOST": host, "GCE_METADATA_IP": host}
        # The site's proxy, from which only the store's server is exempt, gives no tokens.
        env["http_proxy"] = env["https_proxy"]
        subprocess.run([sys.executable, PROGRAMS / "write_a_file.py", gcs.url], env=env, check=True, timeout=PATIENCE)
    assert tokens_sent(gcs) == [None] + ["Bearer of the node"] * 2


def test_a_missing_key_file_is_reported_at_once(gcs, tmp_path):  # noqa: F811
    with pytest.raises(StorageError, match=r"absent\.json was not found.*GOOGLE_APPLICATION_CREDENTIALS") as raised:
        works(gcs, gcs.env | {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "absent.json")})
    assert not raised.value.passing
