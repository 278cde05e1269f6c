import pytest

from router.cli.config import ConfigError, load_settings

A, B = "http://127.0.0.1:1", "http://127.0.0.1:2"


@pytest.fixture
def load(tmp_path):
    def load(text=None, environment=None, **flags):
        file = None
        if text is not None:
            file = tmp_path / "router.yaml"
            file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(flags, environment or {}, file)

    return load


def urls(settings):
    return [backend.url for backend in settings.backends]


def test_flags_beat_variables_which_beat_the_file(load):
    settings = load(
        "port: 1\nadmin_port: 1\nhost: file\nrender: {mode: always, timeout_s: 9}",
        {"WARMROUTE_PORT": "2", "WARMROUTE_ADMIN_PORT": "2", "WARMROUTE_RENDER_TIMEOUT_S": "3"},
        port="3",
        host=None,
    )
    assert (settings.port, settings.admin_port, settings.host) == (3, 2, "file")
    assert (settings.render.mode, settings.render.timeout_s) == ("always", 3)


def test_the_render_flag_keeps_the_rest_of_its_section(load):
    settings = load(f"render: {{mode: always, urls: ['{A}']}}", render=(B,))
    assert (settings.render.mode, settings.render.urls) == ("always", [B])


@pytest.mark.parametrize("name", ["WARMROUTE_BACKEND", "WARMROUTE_BACKENDS"])
@pytest.mark.parametrize("text", [f"{A},{B}", f"{A}, {B}", f"{A} {B}", f'["{A}", {{url: "{B}"}}]'])
def test_a_variable_holds_a_list(load, name, text):
    assert urls(load(environment={name: text})) == [A, B]


def test_variables_of_a_kubernetes_service_are_not_settings(load, capsys):
    service = {"WARMROUTE_PORT": "tcp://10.0.0.1:8000", "WARMROUTE_SERVICE_HOST": "10.0.0.1"}
    assert load(environment=service).port == 8000
    assert capsys.readouterr().err == ""


def test_a_misspelt_variable_is_pointed_out(load, capsys):
    load(environment={"WARMROUTE_RENDER_MOD": "always"})
    assert "did you mean WARMROUTE_RENDER_MODE?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [("TENANTS_A_API_KEY", "k"), ("TENANTS", " "), ("API_KEY", "k"), ("TLS_CERT", "a.pem")],
)
def test_a_variable_that_was_meant_to_guard_the_router_is_never_ignored(load, name, text):
    with pytest.raises(ConfigError, match=f"^WARMROUTE_{name} is "):
        load(environment={f"WARMROUTE_{name}": text})


def test_a_variable_hides_no_mistake_in_the_file(load):
    with pytest.raises(ConfigError, match="render must be a mapping"):
        load("render: always", {"WARMROUTE_RENDER_TIMEOUT_S": "3"})


def test_a_host_may_be_called_v1(load):
    assert urls(load(backend=("http://v1",))) == ["http://v1"]


@pytest.mark.parametrize("url", [A, f"{A}/", f"{A}/v1", f"{A}/v1/", f" {A} "])
def test_a_backend_is_known_by_its_root(load, url):
    assert urls(load(backend=(url,))) == [A]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(load, encoding):
    text = f"# café\r\nbackends:\r\n  - url: {A}\r\n  - {B}\r\n\r\nrender:\r\n"
    assert urls(load(text.encode(encoding))) == [A, B]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot: 1", "prot is not a setting; did you mean port?"),
        ("render: {mod: auto}", "render.mod is not a setting; did you mean mode?"),
        ("backends: [{uri: x}]", "backends[0].uri is not a setting; did you mean url?"),
        ("tenants: {a: {key: x}}", "tenants.a.key is not a setting; did you mean api_key?"),
        ("tenants: {a: {priority: 1}}", "tenants.a.api_key is missing"),
        ("render: {mode: never}", "render.mode should be 'auto' or 'always' (got 'never')"),
        ("render: always", "render must be a mapping with the keys urls, mode"),
        ("render.mode: always", "nest it, as in `render: {mode: ...}`"),
        ("host:\u00a0a\nport: 1", "it holds a no-break space"),
        ("port: yes", "port cannot be true or false"),
        ("backends: ['http://a:1', {url: 'http://a:1', role: decode}]", "lists http://a:1 twice"),
        ("discovery: {kubernetes: {namespace: a}}", "discovery.kubernetes needs a selector"),
        ("port: 70000", "port should be less than or equal to 65535"),
        ("backends: [a:8000]", "backends[0].url must be a URL such as http://10.0.0.5:8000"),
        ("port: 1\nport: 2", "line 2: port is set twice"),
        ("render:\n\tmode: auto", "line 2: found character '\\t' that cannot start any token; in"),
        ("- port", "must be a mapping of keys to values"),
        (b"host: caf\xe9", "is not YAML in UTF-8"),
        ("tls: {cert_file: /no/such.pem}", "tls.cert_file path does not point to a file"),
        ("tenants: {a: {api_key: k}, b: {api_key: k}}", "tenants a and b need different API keys"),
        ("limits: {total_body_bytes: 5}", "needs a total_body_bytes of at least body_bytes"),
    ],
)
def test_a_mistake_gets_one_line_that_says_what_to_change(load, text, message):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert message in raised.value.message
    assert "\n" not in raised.value.message


def test_a_mistake_names_the_flag_or_variable_that_holds_it(load):
    with pytest.raises(ConfigError, match=r"^--port should be a valid integer"):
        load("port: 1", port="eighty")
    with pytest.raises(ConfigError, match=r"^WARMROUTE_RENDER_MODE should be"):
        load(environment={"WARMROUTE_RENDER_MODE": "sometimes"})


@pytest.mark.parametrize(
    "text",
    [
        "backend_api_key: 'sécret'",
        "backends: ['http://me:sécret@a:1']",
        "backend_api_key: sécret: x",
        "tenants: {a: sécret}",
        "tenants: sécret",
    ],
)
def test_a_mistake_never_quotes_a_key(load, text):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert "sécret" not in raised.value.message


@pytest.mark.parametrize(
    "value", ["k3y", "a: b #c", "{x: [1]}", "007", "true", "${OTHER}", "*a'\""]
)
@pytest.mark.parametrize(
    "text",
    [
        "tenants:\n  a:\n    api_key: ${KEY}  # not ${UNSET}",
        "tenants: {a: {api_key: ${KEY}}}",
        "tenants: {a: {api_key: '${KEY}', priority: 1}}",
        '{"tenants": {"a": {"api_key": "${KEY}"}}}'.encode("utf-16"),
    ],
)
def test_a_reference_reads_the_environment_and_its_value_is_never_parsed(load, text, value):
    assert load(text, {"KEY": value}).tenants["a"].api_key.get_secret_value() == value


def test_references_work_within_text_and_for_any_type(load):
    settings = load(
        "backends: [http://${HOST}:${PORT}/v1]\nport: ${PORT}\nreply_headers: ${NO}\n"
        "models: {${HOST}: {prefix_lm: true}}\nbackend_api_key: a$$b$c$${HOST}",
        {"HOST": "h", "PORT": "81", "NO": "false", "WARMROUTE_TENANTS": "{a: {api_key: ${HOST}}}"},
    )
    assert (urls(settings), settings.port, settings.reply_headers) == (["http://h:81"], 81, False)
    assert settings.models["h"].prefix_lm
    assert settings.backend_api_key.get_secret_value() == "a$$b$c${HOST}"
    assert settings.tenants["a"].api_key.get_secret_value() == "h"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nhost: ${UNSET}", "line 2: the environment variable UNSET is not set"),
        ("tenants: {a: {api_key: k-${EMPTY}}}", "the environment variable EMPTY is empty"),
        ("tenants: {a: {api_key: ''}}", "not empty"),
        ("tenants: {a: {api_key: ${KEY:-x}}}", "as ${NAME}, with no default"),
        ("backend_api_key: ${KEY", "a literal ${ as $${"),
        ("backend_api_key: $KEY", "write $KEY as ${KEY}"),
        ("port: ${KEY}", "(got '${KEY}')"),
        ("port: !!bool ${KEY}", "is not YAML"),
        ("backends: [${KEY}]", "(got '${KEY}')"),
        ("allow_media_hosts: [${KEY}]", "${KEY}"),
        ("models: {${KEY}: {prefix_lm: 7}}", "models.${KEY}.prefix_lm"),
        ("models: {${KEY}: {}, ${KEY}: {}}", "${KEY} is set twice"),
        ("api_key: ${KEY}", "give each client a key, as `tenants: {my-app: {api_key: "),
    ],
)
def test_a_bad_reference_is_named_and_its_value_is_not(load, text, message):
    with pytest.raises(ConfigError) as raised:
        load(text, {"KEY": "hush /hush", "EMPTY": ""})
    assert message in raised.value.message
    assert "hush" not in raised.value.message
