"""An upstream's credential from a token endpoint that oauthlib runs, and an API that it guards."""

import base64
import json
from types import SimpleNamespace
from urllib.parse import unquote_plus

import pytest
from conftest import PERMIT, Payments, stand_in
from oauthlib import oauth2

SECRET = "a secret:with+&=%signs"
SETTINGS = """
[upstreams.crm]
url = "{url}"
[upstreams.crm.oauth]
token_url = "{url}/token"
client_id = "aegis"
scope = ["contacts.read", "contacts.write"]
"""
CONFIDENTIAL = 'client_secret_env = "SECRET"\n'
REFRESH = 'refresh_token_env = "REFRESH"\n'


class Accounts(oauth2.RequestValidator):
    """The storage that oauthlib leaves to its user. A refresh token is good for one use."""

    def __init__(self):
        self.method = "basic"
        self.access_tokens, self.refresh_tokens, self.grants = {}, {"first"}, []

    def client_authentication_required(self, request):
        return self.method != "none"

    def authenticate_client(self, request):
        offered = {}
        if header := request.headers.get("authorization"):
            pair = base64.b64decode(header.removeprefix("Basic ")).decode().split(":")
            offered["basic"] = [unquote_plus(part) for part in pair]
        if request.client_secret:
            offered["post"] = [request.client_id, request.client_secret]
        request.client = SimpleNamespace(client_id="aegis")
        return offered == {self.method: ["aegis", SECRET]}

    def authenticate_client_id(self, client_id, request):
        request.client = SimpleNamespace(client_id="aegis")
        return client_id == "aegis"

    def validate_grant_type(self, client_id, grant_type, client, request):
        return True

    def get_original_scopes(self, refresh_token, request):
        return ["contacts.read", "contacts.write"]

    def validate_scopes(self, client_id, scopes, client, request):
        return set(scopes) <= {"contacts.read", "contacts.write"}

    def validate_refresh_token(self, refresh_token, client, request):
        return refresh_token in self.refresh_tokens

    def save_bearer_token(self, token, request):
        self.grants.append(request.grant_type)
        self.access_tokens[token["access_token"]] = request.scopes
        if "refresh_token" in token:
            self.refresh_tokens = {token["refresh_token"]}

    def validate_bearer_token(self, token, scopes, request):
        return set(scopes) <= set(self.access_tokens.get(token, []))


class Provider(Payments):
    def do_POST(self):
        request = (self.server.url + self.path, "POST", self.body().decode(), dict(self.headers))
        library = oauth2.Server(self.server.accounts)
        if self.path == "/token":
            _, body, status = library.create_token_response(*request)
        else:
            valid, _ = library.verify_request(*request, scopes=["contacts.write"])
            body, status = "{}", 200 if valid else 401
            self.server.seen.append(status)
        self.answer(status, body)


@pytest.fixture
def provider():
    with stand_in(Provider) as server:
        server.accounts = Accounts()
        yield server


@pytest.fixture
def start(gateway, provider):
    def start(settings, secret=SECRET, refresh="first"):
        gateway.stop()
        settings = SETTINGS.format(url=provider.url) + settings
        gateway.start(settings, PERMIT, SECRET=secret, REFRESH=refresh)

    return start


def call(gateway):
    return gateway.send("POST", "/crm/contacts", {"name": "Ana"})


@pytest.mark.parametrize(("method", "setting"), [("basic", ""), ("post", 'client_auth = "post"')])
def test_client_credentials_give_one_token_for_many_calls(
    gateway, provider, start, method, setting
):
    provider.accounts.method = method
    start(CONFIDENTIAL + setting)
    assert [call(gateway)[0] for _ in range(3)] == [200] * 3
    assert provider.accounts.grants == ["client_credentials"]


def test_a_revoked_access_token_is_replaced_for_the_next_call(gateway, provider, start):
    start(CONFIDENTIAL)
    assert call(gateway)[0] == 200
    provider.accounts.access_tokens.clear()
    assert [call(gateway)[0] for _ in range(2)] == [401, 200]
    assert provider.accounts.grants == ["client_credentials"] * 2


def test_a_wrong_secret_gives_502_and_nothing_is_sent(gateway, provider, start):
    start(CONFIDENTIAL, secret="another")
    status, reply = call(gateway)
    assert (status, provider.seen) == (502, [])
    assert "invalid_client" in json.loads(reply)["reason"]


@pytest.mark.parametrize(("method", "setting"), [("basic", CONFIDENTIAL), ("none", "")])
def test_a_rotated_refresh_token_survives_restarts(gateway, provider, start, method, setting):
    provider.accounts.method = method
    for _ in range(3):
        start(REFRESH + setting)
        assert call(gateway)[0] == 200
    assert provider.accounts.grants == ["refresh_token"] * 3
    [newest] = provider.accounts.refresh_tokens
    files = [path for path in gateway.folder.rglob("*") if path.is_file()]
    assert newest != "first" and not any(newest.encode() in path.read_bytes() for path in files)


def test_a_newly_configured_refresh_token_replaces_the_rotated_one(gateway, provider, start):
    start(REFRESH + CONFIDENTIAL)
    assert call(gateway)[0] == 200
    provider.accounts.refresh_tokens = {"second"}
    start(REFRESH + CONFIDENTIAL, refresh="second")
    assert call(gateway)[0] == 200
