"""The pytest entry point. It lies outside the package so that, unasked, it imports no torch."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchclose")
    group.addoption(
        "--torchclose",
        action="store_true",
        help="run torch.testing.assert_close and torch.allclose on torchclose's operators",
    )
    group.addoption(
        "--torchclose-audit",
        action="store_true",
        help="report how much of its tolerance each comparison uses; changes no outcome",
    )
    group.addoption(
        "--torchclose-audit-json",
        metavar="FILE",
        help="write that report to FILE; implies --torchclose-audit",
    )


def _start(config: pytest.Config, options: object) -> None:
    flags = vars(options)
    take_over, json_path = flags["torchclose"], flags["torchclose_audit_json"]
    audit = flags["torchclose_audit"] or json_path is not None
    if (take_over or audit) and not config.pluginmanager.has_plugin("torchclose-session"):
        from torchclose._plugin.session import Session

        config.pluginmanager.register(
            Session(config, take_over, audit, json_path), "torchclose-session"
        )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Before any conftest.py can import assert_close by name.
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    # For those who load the plugin from a conftest.py, which is too late for the hook above.
    _start(config, config.option)
