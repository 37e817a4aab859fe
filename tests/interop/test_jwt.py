"""Tokens that PyJWT signs, checked against keys that it exports."""

import hmac
import json
import time

import jwt
import pytest
from conftest import PERMIT, Gateway
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from jwt.utils import base64url_encode

RSA = rsa.generate_private_key(65537, 2048)
KEYS = {
    **dict.fromkeys(["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"], RSA),
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "ES384": ec.generate_private_key(ec.SECP384R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}
SHORT = rsa.generate_private_key(65537, 1024)
SETTINGS = """
[issuers.idp]
issuer = "https://idp.example"
audience = "aegis"
jwks_file = "keys.json"
agents.service-7 = "billing"
"""


def jwk(algorithm, key, name):
    exported = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
    return exported | {"kid": name}


def claims(**changes):
    usual = {"iss": "https://idp.example", "aud": "aegis", "sub": "service-7"}
    merged = usual | {"exp": int(time.time()) + 600} | changes
    return {name: value for name, value in merged.items() if value is not None}


def sign(algorithm="RS256", key=None, header=None, **changes):
    header = {"kid": algorithm} | (header or {})
    return jwt.encode(claims(**changes), key or KEYS[algorithm], algorithm, header)


def start(gateway, settings):
    keys = [jwk(algorithm, key, algorithm) for algorithm, key in KEYS.items()]
    keys.append(jwk("RS256", SHORT, "short"))
    (gateway.folder / "keys.json").write_text(json.dumps({"keys": keys}))
    gateway.start(SETTINGS + settings, PERMIT)


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    gateway = Gateway(tmp_path_factory.mktemp("jwt"))
    start(gateway, f"algorithms = {json.dumps(list(KEYS))}")
    yield gateway
    gateway.stop()


@pytest.mark.parametrize("algorithm", KEYS)
def test_an_algorithm_is_accepted_and_its_signature_checked(verifier, algorithm):
    token = sign(algorithm)
    assert verifier.write_as(token)[0] == 200
    longer = sign(algorithm, exp=time.time() + 9999)
    status, reply = verifier.write_as(f"{longer.rpartition('.')[0]}.{token.rpartition('.')[2]}")
    assert status == 401 and "wrong signature" in reply


def test_only_rs256_and_es256_are_accepted_by_default(gateway):
    start(gateway, "")
    statuses = {algorithm: gateway.write_as(sign(algorithm))[0] for algorithm in KEYS}
    assert statuses == dict.fromkeys(KEYS, 401) | {"RS256": 200, "ES256": 200}


def test_times_may_be_fractions_and_nbf_a_little_ahead(verifier):
    now = int(time.time())
    assert verifier.write_as(sign(exp=now + 600.5, nbf=now + 30.5, iat=now + 0.5))[0] == 200


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"exp": int(time.time()) - 2}, "has expired"),
        ({"exp": None}, "lacks"),
        ({"nbf": int(time.time()) + 86400}, "not valid yet"),
        ({"aud": "another"}, "another audience"),
        ({"aud": None}, "lacks"),
    ],
)
def test_wrong_claims_get_401_with_the_reason(verifier, changes, reason):
    status, reply = verifier.write_as(sign(**changes))
    assert status == 401 and reason in reply


def test_an_unsigned_token_gets_401(verifier):
    assert verifier.write_as(jwt.encode(claims(), None, "none", {"kid": "RS256"}))[0] == 401


@pytest.mark.parametrize("encoding", ["PEM", "DER"])
@pytest.mark.parametrize("layout", ["SubjectPublicKeyInfo", "PKCS1"])
def test_hs256_with_the_public_key_as_its_secret_gets_401(verifier, encoding, layout):
    secret = RSA.public_key().public_bytes(
        getattr(serialization.Encoding, encoding), getattr(serialization.PublicFormat, layout)
    )
    # PyJWT will not take a public key for a secret, so only the header and the claims are its own.
    signed = sign("HS256", "x" * 32, {"kid": "RS256"}).rpartition(".")[0]
    signature = base64url_encode(hmac.digest(secret, signed.encode(), "sha256")).decode()
    assert verifier.write_as(f"{signed}.{signature}")[0] == 401


def test_an_unknown_header_gets_401_only_if_it_is_critical(verifier):
    assert verifier.write_as(sign(header={"tenant": "a"}))[0] == 200
    assert verifier.write_as(sign(header={"tenant": "a", "crit": ["tenant"]}))[0] == 401


def test_an_rsa_key_under_2048_bits_gets_401(verifier):
    with pytest.warns(jwt.InsecureKeyLengthWarning):
        token = sign("RS256", SHORT, {"kid": "short"})
    assert verifier.write_as(token)[0] == 401
