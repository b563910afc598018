import pytest

from authsrv.protocol.errors import InputError
from authsrv.server.core import settings
from authsrv.server.core.db import engine


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_with(toml=None, flags=None, **environment):
        if toml is not None:
            (tmp_path / "authsrv.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
        for name, value in environment.items():
            monkeypatch.setenv(f"AUTHSRV_{name}", value)
        return settings.load(flags or {})

    return load_with


def test_flags_beat_the_environment_which_beats_the_file(load):
    assert load().issuer == "http://localhost:9000"
    assert load("port = 1").issuer == "http://localhost:1"
    assert load(PORT="2").issuer == "http://localhost:2"
    assert load(flags={"port": 3}).issuer == "http://localhost:3"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_works_as_people_save_and_type_it(load, encoding):
    lines = [
        'AUTHSRV_ISSUER = " https://Auth.test/ "',
        'access-token-ttl = "2 Hours"',
        'trusted_proxies = ["10.0.0.1/8"]',
    ]

    loaded = load("\r\n".join(lines).encode(encoding), RATE_LIMITS="off", FETCH_ALLOW_NETWORKS="::1, 10.1.0.0/16,")

    assert loaded.issuer == "https://auth.test"
    assert loaded.access_token_ttl == 7200
    assert loaded.rate_limits is False
    assert [str(network) for network in loaded.trusted_proxies] == ["10.0.0.0/8"]
    assert [str(network) for network in loaded.fetch_allow_networks] == ["::1/128", "10.1.0.0/16"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ISUER": "x"}, "AUTHSRV_ISUER is not a setting. Did you mean AUTHSRV_ISSUER?"),
        ({"toml": "refresh_grase = 1"}, "refresh_grase is not a setting. Did you mean refresh_grace?"),
        ({"toml": "[server]\nport = 1"}, "under no [table]"),
        ({"toml": "port = 1\nissuer = https://a.test"}, "line 2"),
        ({"toml": b"# caf\xe9"}, "line 1 is not UTF-8"),
        ({"ISSUER": "http://auth.test"}, "must use https"),
        ({"ISSUER": "https://auth.test/?a=b"}, "no query"),
        ({"ACCESS_TOKEN_TTL": "soon"}, "AUTHSRV_ACCESS_TOKEN_TTL): 'soon' is not a duration"),
        ({"TRUSTED_PROXIES": "everyone"}, "AUTHSRV_TRUSTED_PROXIES"),
        ({"SECRET_KEY": "short"}, "32 characters"),
        ({"SECRET_KEY_FILE": "absent"}, "cannot read absent"),
    ],
)
def test_a_bad_setting_is_named(load, given, message):
    with pytest.raises(InputError) as raised:
        load(**given)

    assert message in str(raised.value)


def test_the_variables_that_kubernetes_sets_are_ignored(load):
    assert load(PORT="tcp://10.0.0.1:80", PORT_80_TCP="x", SERVICE_HOST="10.0.0.1").port == 9000


@pytest.mark.parametrize("scheme", ["postgres", "postgresql"])
def test_both_spellings_of_postgresql_work(load, scheme):
    assert engine.locate(load(DATABASE_URL=f"{scheme}://u:p@db/x")).drivername == "postgresql+psycopg"
