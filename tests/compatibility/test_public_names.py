"""Check that the product still offers every name in public_names.toml and public_names.c.

The product may offer more than the lists do, but never less, and it may not require an argument
that was optional. Each check goes through an interface that users have, so moving or renaming
private code cannot affect it.
"""

import inspect
import json
import os
import re
import signal
import subprocess
import tomllib
from pathlib import Path

import click
import pytest
from prometheus_client.parser import text_string_to_metric_families

import phcsyncd
import phcsyncd.cli
from tests.support.harness import COMMAND, ROOT, cli, compile_c, fetch, receive, run, wait_for

HERE = Path(__file__).parent
FROZEN = tomllib.loads((HERE / "public_names.toml").read_text())
STORED = HERE / "stored/1.1.0"


def missing(frozen, offered):
    """Return the frozen items that are not among those offered."""
    return [item for item in frozen if item not in offered]


# Commands


def find_command(words):
    """Return the click command that a line such as "phcsyncd history info" names."""
    [command] = {item for item in vars(phcsyncd.cli).values() if isinstance(item, click.Group)}
    for word in words.split()[1:]:
        command = command.get_command(click.Context(command), word)
        assert command, f"there is no command {words!r}"
    return command


def describe_parameters(command):
    """Return each option and argument of a command, in the form that the frozen list uses."""
    described, position = {}, 0
    for parameter in command.get_params(click.Context(command, **command.context_settings)):
        info = parameter.to_info_dict()
        names = [*parameter.opts, *parameter.secondary_opts]
        if isinstance(parameter, click.Argument):
            position += 1
            names = [f"argument-{position}"]
        has_default = info["default"] and isinstance(info["default"], str | int | float)
        facts = {
            "flag": bool(info.get("is_flag")),
            "required": parameter.required,
            "repeats": parameter.multiple or parameter.nargs == -1,
            "choices": list(info["type"].get("choices", ())),
            "default": has_default and info["default"],
            "variable": parameter.envvar,
        }
        for name in names:
            described[name] = {key: value for key, value in facts.items() if value}
    return described


@pytest.mark.parametrize("words", FROZEN["commands"])
def test_a_command_has_its_options_and_requires_no_new_one(words):
    frozen, today = FROZEN["commands"][words], describe_parameters(find_command(words))
    assert missing(frozen, today) == []
    for name, facts in frozen.items():
        assert missing(facts.get("choices", ()), today[name].get("choices", ())) == [], name
        assert facts.get("flag") == today[name].get("flag"), name
        for key in facts.keys() & {"repeats", "default", "variable"}:
            assert facts[key] == today[name].get(key), name
    required = [name for name, facts in today.items() if facts.get("required")]
    assert [name for name in required if not frozen.get(name, {}).get("required")] == []


def key_paths(value, prefix=""):
    """Yield the path of every key in a JSON value, such as "clocks.name". Lists add nothing."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from key_paths(item, f"{prefix}{key}.")


@pytest.mark.parametrize("line", FROZEN["outputs"], ids=lambda line: line[:60])
def test_a_command_has_its_exit_status_and_json_keys(full_daemon, line):
    frozen = FROZEN["outputs"][line]
    done = full_daemon.cli(*line.split(), cwd=STORED, status=frozen["exit_status"])
    if "keys" in frozen:
        paths = [
            f"{parent}.{key}".lstrip(".")
            for parent, keys in frozen["keys"].items()
            for key in keys.split()
        ]
        assert missing(paths, set(key_paths(json.loads(done.stdout)))) == []


def test_a_signal_gives_the_exit_status_128_plus_its_number(full_daemon):
    command = [*COMMAND, "status", "--watch", "--json"]
    with subprocess.Popen(command, env=full_daemon.env, stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        watcher.send_signal(signal.SIGTERM)
        # A shell reports both of these as 128 + N.
        assert watcher.wait(60) in (128 + signal.SIGTERM, -signal.SIGTERM)


@pytest.mark.parametrize("line", FROZEN["columns"], ids=lambda line: line.split()[0])
def test_an_output_table_has_its_columns(line):
    header = cli(*line.split(), cwd=STORED).stdout.splitlines()[0]
    assert missing(FROZEN["columns"][line].split(), header.split(",")) == []


# Python


def find_python_name(path):
    """Return the object at a dotted path, whose first part must be in `phcsyncd.__all__`."""
    assert path.split(".")[0] in phcsyncd.__all__
    found = phcsyncd
    for name in path.split("."):
        found = getattr(found, name)
    return found


@pytest.mark.parametrize("path", FROZEN["python"]["functions"])
def test_a_python_function_has_its_parameters_and_requires_no_new_one(path):
    function, text = find_python_name(path), FROZEN["python"]["functions"][path]
    assert inspect.iscoroutinefunction(function) == text.startswith("async ")
    frozen = inspect.signature(eval(f"lambda {text.removeprefix('async ')[1:-1]}: None")).parameters
    today = dict(inspect.signature(function).parameters)
    today.pop("self", None)
    assert missing(frozen, today) == []
    for position, (name, old) in enumerate(frozen.items()):
        new = today[name]
        assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD), name
        assert old.kind == old.KEYWORD_ONLY or list(today).index(name) == position, name
        assert old.default is old.empty or old.default == new.default, name
    assert missing([name for name, new in today.items() if new.default is new.empty], frozen) == []


@pytest.mark.parametrize("name", FROZEN["python"]["classes"])
def test_a_python_class_has_its_bases_and_members(name):
    found, frozen = find_python_name(name), FROZEN["python"]["classes"][name]
    assert missing(frozen.get("bases", ()), [base.__name__ for base in found.__mro__]) == []
    assert missing(frozen.get("members", ()), dir(found)) == []
    if "fields" in frozen:
        assert list(found._fields) == frozen["fields"]


def test_python_constants_have_their_values():
    frozen = FROZEN["python"]["constants"]
    assert {name: find_python_name(name) for name in frozen} == frozen


def test_python_statuses_have_their_numbers():
    statuses = {word: phcsyncd.Status[word.upper()] for word in FROZEN["statuses"]}
    today = {word: {"number": s.value, "has_time": s.has_time} for word, s in statuses.items()}
    assert today == FROZEN["statuses"]


def test_a_batch_of_answers_has_its_buffers():
    times = phcsyncd.open_history(STORED / "export.phch", "sim").convert_many([0])
    frozen = FROZEN["python"]["classes"]["Times"]["buffer_item_bytes"]
    assert {name: memoryview(getattr(times, name)).itemsize for name in frozen} == frozen


def test_the_error_for_a_stamp_with_no_time_has_a_status():
    with pytest.raises(phcsyncd.NoTime) as caught:
        phcsyncd.open_history(STORED / "export.phch", "sim").convert(0)
    assert caught.value.status == phcsyncd.Status.OUT_OF_RANGE


# C


@pytest.mark.parametrize("macros", [[], ["-DPHCSYNC_NO_SIMD"]], ids=["default", "no_simd"])
def test_the_c_header_alone_has_its_names(tmp_path, macros):
    program = compile_c(tmp_path / "names", HERE / "public_names.c", "-std=c11", "-O0", *macros)
    assert run(program).stdout.split() == list(FROZEN["statuses"])


def test_the_c_library_has_its_names_and_symbol_versions(tmp_path):
    library = tmp_path / FROZEN["library"]["soname"]
    run("make", "-C", ROOT, "library", f"LIBRARY={library}", "CFLAGS=-O0")
    exported = run("nm", "--dynamic", "--defined-only", library).stdout.replace("@@", "@").split()
    assert missing(FROZEN["library"]["symbols"], exported) == []
    program = compile_c(tmp_path / "names", HERE / "public_names.c", "-DPHCSYNC_SHARED", library)
    assert "U phcsync_open" in run("nm", program).stdout
    printed = run(program, env={"LD_LIBRARY_PATH": tmp_path}).stdout
    assert printed.split() == list(FROZEN["statuses"])


# The config and the environment


@pytest.mark.parametrize("name", FROZEN["config"]["accepted"])
def test_a_config_is_accepted(tmp_path, name):
    (tmp_path / "config.toml").write_text(FROZEN["config"]["accepted"][name])
    cli("check-config", tmp_path / "config.toml")


def test_an_empty_config_has_the_defaults_and_the_host_from_the_environment():
    printed = cli("check-config", os.devnull, env=os.environ | {"PHCSYNCD_HOST": "ash"}).stdout
    settings = re.findall(r"\w+ = [^,\n]+", printed)
    assert missing([*FROZEN["config"]["defaults"], "host = ash"], settings) == []


@pytest.mark.parametrize("variable", FROZEN["directories"])
def test_a_variable_chooses_a_directory_that_has_its_files(full_daemon, variable):
    """The daemon is told its directories only through these variables."""
    folder = Path(full_daemon.env[variable])
    paths = [folder / name for name in FROZEN["directories"][variable]]
    wait_for(lambda: all(path.exists() for path in paths), f"all of {paths}", timeout_s=10)


# The socket and the metrics


def describe_interface(daemon, interface):
    """Return each member of a Varlink interface as its lists of fields: [takes, gives] or [has]."""
    call = {
        "method": "org.varlink.service.GetInterfaceDescription",
        "parameters": {"interface": interface},
    }
    with daemon.socket() as connection:
        connection.sendall(json.dumps(call).encode() + b"\0")
        text = re.sub(r"#.*", "", receive(connection)["parameters"]["description"])
    pattern = r"(type|method|error) (\w+)\s*(\(.*?\)(?:\s*->\s*\(.*?\))?)"
    return {
        f"{kind} {name}": [re.findall(r"\w+: [^,\s)]+", part) for part in body.split("->")]
        for kind, name, body in re.findall(pattern, text, re.DOTALL)
    }


def test_the_socket_has_its_methods_types_and_errors(full_daemon):
    for interface, members in FROZEN["socket"].items():
        today = describe_interface(full_daemon, interface)
        assert missing(members, today) == []
        for name, frozen in members.items():
            if name.startswith("method"):
                takes, gives = today[name]
                assert missing(frozen["takes"], takes) + missing(frozen["gives"], gives) == [], name
                assert missing([f for f in takes if ": ?" not in f], frozen["takes"]) == [], name
            else:
                assert missing(frozen, today[name][0]) == [], name


def test_metrics_have_their_types_and_labels(full_daemon):
    today = {}
    for family in text_string_to_metric_families(fetch(f"{full_daemon.port}/metrics")):
        for sample in family.samples:
            today.setdefault(sample.name, (family.type, []))[1].append(sample.labels)
    assert missing(FROZEN["metrics"], today) == []
    for name, frozen in FROZEN["metrics"].items():
        kind, series = today[name]
        labels = frozen.get("labels", {})
        assert (kind, set(series[0])) == (frozen["type"], set(labels)), name
        for label, values in labels.items():
            assert missing(values.split(), [each[label] for each in series]) == [], name
