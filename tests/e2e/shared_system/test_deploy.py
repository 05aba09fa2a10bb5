"""Checks of `deploy/` that need no Docker engine or Kubernetes cluster."""

import json
import os
import subprocess

import kubernetes_validate
import pytest
import urllib3
import yaml
from harness import ROOT, T0, require_program, wait_until

from swingstream.app.cli.main import cli
from swingstream.app.local.downloads import install_conda_package
from swingstream.app.local.processes import ChildProcess, find_free_port, is_listening, wait_for_children

DEPLOY_DIRECTORY = ROOT / "deploy"


def run_command(*command, **env):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "files", [["compose.yaml"], ["compose.yaml", "compose.cluster.yaml"]], ids=["single", "cluster"]
)
def test_compose_files_are_valid_and_publish_only_on_loopback(files):
    compose = next(install_conda_package("docker-compose").parent.rglob("docker-compose"))
    resolved_config = run_command(
        compose,
        *(f"--file={DEPLOY_DIRECTORY / name}" for name in files),
        "config",
        SWINGSTREAM_API_KEY="k",
        GRAFANA_PASSWORD="p",
    )
    services = yaml.safe_load(resolved_config)["services"].values()
    assert sum("build" in service for service in services) == 1
    roles = [service for service in services if service["image"] == "swingstream"]
    assert {"cluster" in role["environment"]["SWINGSTREAM_REDIS"] for role in roles} == {len(files) == 2}
    assert all(("join" in role["depends_on"]) != ("redis" in role["depends_on"]) for role in roles)
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}
    assert all(
        os.path.exists(volume["source"])
        for service in services
        for volume in service.get("volumes", [])
        if volume["type"] == "bind"
    )


def test_manifests_match_kubernetes_schemas_and_cli_options():
    for document in (
        manifest
        for path in DEPLOY_DIRECTORY.glob("kubernetes/*.yaml")
        for manifest in yaml.safe_load_all(path.read_text())
    ):
        if document["kind"] == "Kustomization":
            assert all((DEPLOY_DIRECTORY / "kubernetes" / name).exists() for name in document["resources"])
            continue
        kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)
        if document["kind"] == "Deployment":
            role, *flags = document["spec"]["template"]["spec"]["containers"][0]["args"]
            assert cli.commands[role].make_context(role, flags).params
        elif document["kind"] == "ConfigMap":
            assert document["data"].keys() <= {option.envvar for option in cli.commands["ingest"].params}


def test_prometheus_config_is_valid_and_every_alert_fires():
    promtool, config_directory = require_program("promtool"), DEPLOY_DIRECTORY / "prometheus"
    assert "11 rules found" in run_command(
        promtool, "check", "config", config_directory / "prometheus.yml", config_directory / "kubernetes.yml"
    )
    assert "SUCCESS" in run_command(promtool, "test", "rules", config_directory / "alerts.test.yml")


def test_prometheus_has_data_for_every_alert_and_panel(site, tmp_path):
    config, port = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/prometheus.yml").read_text()), find_free_port()
    targets = [
        f"127.0.0.1:{role['metrics_port'] or site.settings.port}" for role in site.get_status()["roles"].values()
    ]
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY_DIRECTORY / "prometheus/alerts.yml")]
    config["scrape_configs"][0] |= {"dns_sd_configs": [], "static_configs": [{"targets": targets}]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    server = ChildProcess(
        "prometheus",
        [install_conda_package("prometheus") / "prometheus", f"--web.listen-address=127.0.0.1:{port}"],
        tmp_path,
        cwd=tmp_path,
    )

    def query_prometheus(path, **fields):
        response = urllib3.request("GET", f"http://127.0.0.1:{port}/api/v1/{path}", fields=fields)
        return response.json()["data"] if response.status != 503 else None

    rules = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
    panels = json.loads((DEPLOY_DIRECTORY / "grafana/dashboard.json").read_text())["panels"]
    # With the `bool` modifier, a comparison returns a value whenever both operands have data.
    queries = [rule["expr"].split(" or ")[0].replace(" > ", " > bool ").replace(" == ", " == bool ") for rule in rules]
    queries += [panel["targets"][0]["expr"].replace("$__rate_interval", "1m") for panel in panels]

    def has_data_for_all_queries():
        result = site.send_http_request("POST", "/v1/recommend", {"scenario": "watched"}).json()
        site.send_records(
            "events",
            {
                "item_id": result["items"][0]["item_id"],
                "user_id": "watched",
                "timestamp": T0,
                "request_id": result["request_id"],
            },
        )
        return all((query_prometheus("query", query=query) or {}).get("result") for query in queries)

    site.send_http_request("PUT", "/v1/scenarios/watched", {})
    try:
        wait_for_children(lambda: is_listening(port), [server], "starting Prometheus")
        wait_until(has_data_for_all_queries)
        wait_until(lambda: [target["health"] for target in query_prometheus("targets")["activeTargets"]] == ["up"] * 5)
        assert {rule["health"] for rule in query_prometheus("rules")["groups"][0]["rules"]} == {"ok"}
    finally:
        server.stop()
        site.send_http_request("DELETE", "/v1/scenarios/watched")
