"""`monarch.config`, and the procs that inherit it."""

import pytest
from probes import Probe

import monarch.actor
from monarch.config import (
    clear_runtime_config,
    configure,
    configured,
    get_global_config,
    get_runtime_config,
)


@pytest.fixture(autouse=True)
def _defaults():
    yield
    clear_runtime_config()


def test_overrides_lie_over_the_defaults():
    defaults = get_global_config()
    assert (defaults["cleanup_timeout"], defaults["message_delivery_timeout"]) == ("3s", "30s")
    assert get_runtime_config() == {}
    configure(cleanup_timeout="5s")
    configure(message_delivery_timeout="1m")
    changes = {"cleanup_timeout": "5s", "message_delivery_timeout": "1m"}
    get_runtime_config().clear()
    assert (get_runtime_config(), get_global_config()) == (changes, defaults | changes)
    clear_runtime_config()
    assert (get_runtime_config(), get_global_config()) == ({}, defaults)


def test_configured_nests_and_restores_after_an_error():
    with configured(cleanup_timeout="1s") as active:
        assert active["cleanup_timeout"] == "1s"
        with pytest.raises(KeyError), configured(cleanup_timeout="2s", stop_timeout="2s"):
            assert get_global_config()["cleanup_timeout"] == "2s"
            raise KeyError
        assert get_runtime_config() == {"cleanup_timeout": "1s"}
    assert get_runtime_config() == {}


def test_an_unknown_key_is_stored_with_a_warning_at_the_caller():
    with pytest.warns(UserWarning, match="tail_log_lines") as caught:
        configure(tail_log_lines=100)
        assert get_global_config()["tail_log_lines"] == 100
        clear_runtime_config()
        with configured(tail_log_lines=5):
            assert get_runtime_config() == {"tail_log_lines": 5}
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.parametrize("value", ["soon", "3 parsecs", "", "-1s", None, float("nan")])
def test_a_bad_value_changes_nothing(value):
    with pytest.raises(ValueError, match="cleanup_timeout"):
        configure(stop_timeout="1s", cleanup_timeout=value)
    assert get_runtime_config() == {}


def test_the_actor_modules_config_object():
    assert monarch.actor.config.prefix_python_logs_with_actor is True
    monarch.actor.config.prefix_python_logs_with_actor = False
    assert get_global_config()["prefix_python_logs_with_actor"] is False


def test_procs_inherit_the_settings_and_keep_their_own_changes(isolated_backend):
    configure(cleanup_timeout="7s")
    probe = isolated_backend.proc_mesh(gpus=1).spawn("probe", Probe)
    assert probe.run.call_one(get_runtime_config).get() == {"cleanup_timeout": "7s"}
    probe.run.call_one(lambda: configure(cleanup_timeout="9s")).get()
    assert get_runtime_config() == {"cleanup_timeout": "7s"}
