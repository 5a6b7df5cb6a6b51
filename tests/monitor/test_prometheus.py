"""The endpoint, and the files in configs/monitoring against a real Prometheus."""

import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import ringflash
from ringflash.distributed import job
from ringflash.monitor import Monitor, flops, gpu
from tests import ranks
from tests.commands.train.runs import free_port, settings, train_here, wait_for
from tests.reference import GPU

CONFIGS = Path(__file__).parents[2] / "configs/monitoring"
NAME = 'a "run"\\\n} 1'
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs prometheus and promtool"
)


def read(port, path):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/{path}", timeout=10) as response:
        return response.read().decode()


def listening():
    return {tuple(socket.laddr) for socket in psutil.Process().net_connections() if socket.status == "LISTEN"}


def test_it_is_off_unless_asked_for_and_names_stay_text():
    before, port = listening(), free_port()
    with Monitor(ringflash.Ring(), console=False):
        assert listening() == before
    with Monitor(ringflash.Ring(), name=NAME, prometheus=port, console=False) as monitor:
        assert listening() - before == {("127.0.0.1", port)}
        monitor.step(2.5, 7)
        families = {family.name: family for family in text_string_to_metric_families(read(port, "metrics"))}
    assert families["ringflash_loss"].samples[0][1:3] == ({"run": NAME, "model": ""}, 2.5)


def test_a_loops_own_numbers_are_served_too():
    port = free_port()
    with Monitor(ringflash.Ring(), prometheus=port, console=False) as monitor:
        monitor.step(2.5, 7, eval_loss_from_16=3.0, **{"reward/mean": 0.5})
        found = {x.name: x.samples[0].value for x in text_string_to_metric_families(read(port, "metrics"))}
    assert (found["ringflash_eval_loss_from_16"], found["ringflash_reward_mean"]) == (3.0, 0.5)


@needs_prometheus
def test_promtool_accepts_the_rules_and_each_fires_on_its_fault(tmp_path):
    subprocess.run(["promtool", "check", "config", CONFIGS / "prometheus.yaml"], check=True)
    series = {
        "last_report_timestamp_seconds": ("0+60x40", "0x40"),
        "step_seconds": ("60x40", "60x40"),
        "nonfinite": ("0x40", "1x40"),
        "straggle": ("1x40", "2x40"),
        "rank_busy_seconds": ("9x40", "9x40"),
    }
    inputs = [
        {
            "series": f'ringflash_{name}{{run="{run}"' + ',rank="1"' * name.startswith("rank") + "}",
            "values": values,
        }
        for name, both in series.items()
        for run, values in zip(("sound", "sick"), both, strict=True)
    ]
    firing = [
        {"labels": f'{{alertname="Ringflash{name}",run="sick"}}', "value": 1}
        for name in ("Stalled", "NonFiniteLoss", "Straggler")
    ]
    check = {
        "expr": 'count by (alertname, run) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": firing,
    }
    test = {
        "rule_files": [str(CONFIGS / "alerts.yaml")],
        "tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(test))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yaml"], check=True)


def dashboard_queries():
    panels = json.loads((CONFIGS / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    return [query.replace("$run", "(?s).*") for query in queries if "ringflash_" in query]


def train_until_scraped(options, port):
    """Without a GPU, its sensors and its peak rate are stood in for. Returns each query's series."""
    answers, close = {}, Monitor.__exit__

    def answered():
        with suppress(OSError):
            for query in dashboard_queries():
                answers[query] = json.loads(read(port, f"api/v1/query?{urlencode({'query': query})}"))[
                    "data"
                ]["result"]
            return all(answers.values())

    def close_once_scraped(monitor, *failure):
        with suppress(AssertionError):
            wait_for(lambda: job.rank() > 0 or answered(), seconds=40)
        close(monitor, *failure)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Monitor, "__exit__", close_once_scraped)
        if not GPU:
            patch.setattr(gpu.Sensors, "means", lambda _: dict.fromkeys(gpu.SENSORS, 1.0))
            patch.setattr(flops, "peak_flops", lambda _: 1e12)
        train_here(options)
    return answers


@needs_prometheus
@pytest.mark.slow
def test_a_real_server_scrapes_two_ranks_and_answers_every_query_of_the_dashboard(tmp_path):
    ours, theirs = free_port(), free_port()
    config = yaml.safe_load((CONFIGS / "prometheus.yaml").read_text())
    config["global"]["scrape_interval"], config["rule_files"] = "200ms", [str(CONFIGS / "alerts.yaml")]
    config["scrape_configs"] = [
        config["scrape_configs"][0] | {"static_configs": [{"targets": [f"127.0.0.1:{ours}"]}]}
    ]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    flags = [
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=storage",
        f"--web.listen-address=127.0.0.1:{theirs}",
    ]
    with subprocess.Popen(["prometheus", *flags], cwd=tmp_path) as server:
        try:
            options = settings(tmp_path, out=str(tmp_path / NAME), prometheus=str(ours), held_out=0.2)
            answers = ranks.run(2, train_until_scraped, options, theirs)[0]
        finally:
            server.terminate()
    assert list(answers) == dashboard_queries()
    for query, series in answers.items():
        assert [one["metric"]["run"] for one in series] == [NAME] * (
            2 if "ringflash_rank_" in query else 1
        ), query
