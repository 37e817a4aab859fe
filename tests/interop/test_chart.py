"""The Helm chart: a real kube-apiserver accepts what it renders, and the real binary serves it."""

import base64
import copy
import json
import os
import re
import shutil
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from conftest import PERMIT, TOKEN, Gateway, eventually
from fleet.servers import Postgres

ROOT = Path(__file__).parents[2]
EXAMPLE = yaml.safe_load((ROOT / "charts/example-agent/values.yaml").read_text())["aegis"]
NAMESPACE = "agents"
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"

AGENT = """
agents.billing.token_env = "TOKEN"
memory.profile.tier = "persistent"
limits = [{ id = "writes", actions = ["write"], calls = 2, per = "1d" }]
"""
POSTGRES = """
keys.master_key_file = "master.key"
postgres = { url_file = "postgres.url", timeout = "60s" }
"""
SHIPPING = 'object_store.trace = "/mnt/shipped/prod"\n'
VAULT = """
[keys.vault]
url = "https://vault.internal:8200"
key = "aegis"
kubernetes_role = "aegis"
"""
TLS = 'admin_tls = { cert_file = "tls.crt", key_file = "tls.key" }\n'
LONE = {
    "config": AGENT,
    "policies": {"main.cedar": PERMIT},
    "env": [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "billing", "key": "token"}}}],
}
NO_VOLUME = {"persistence": {"enabled": False}}
FLEET = {
    **LONE,
    **NO_VOLUME,
    "config": AGENT + POSTGRES + SHIPPING,
    "secrets": ["fleet"],
    "volumes": [{"name": "shipped", "persistentVolumeClaim": {"claimName": "shipped"}}],
    "volumeMounts": [{"name": "shipped", "mountPath": "/mnt/shipped"}],
}
PROMETHEUS = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
WATCHED = {
    "networkPolicy": {"enabled": True, "admin": [PROMETHEUS]},
    "podMonitor": {"enabled": True},
}
CONTAINER = {
    "name": "agent",
    "image": "agent:1",
    "securityContext": yaml.safe_load((ROOT / "charts/aegis/values.yaml").read_text())[
        "securityContext"
    ],
}


def workload(kind="StatefulSet", pod=None, agent=None, **spec):
    """An agent's own workload, before it has a sidecar."""
    pod = {"containers": [CONTAINER | (agent or {})], **(pod or {})}
    if is_job := kind.endswith("Job"):
        template = {"template": {"spec": {**pod, "restartPolicy": "Never"}}}
    else:
        labels = {"app": "billing"}
        template = {"template": {"metadata": {"labels": labels}, "spec": pod}}
        template["selector"] = {"matchLabels": labels}
    if kind == "CronJob":
        template = {"schedule": "@daily", "jobTemplate": {"spec": template}}
    return {
        "apiVersion": "batch/v1" if is_job else "apps/v1",
        "kind": kind,
        "metadata": {"name": "billing"},
        "spec": template | spec,
    }


def beside(values, *arguments, **keywords):
    """The values of a chart that passes any workload to `aegis.sidecar`."""
    return {"aegis": {"role": "sidecar", **values}, "workload": workload(*arguments, **keywords)}


class Helm:
    def __init__(self, folder):
        self.charts = shutil.copytree(ROOT / "charts", folder / "charts")
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        built = self.run("dependency", "update", "--skip-refresh", self.charts / "example-agent")
        assert built.returncode == 0, built.stderr
        other = shutil.copytree(self.charts / "example-agent", self.charts / "any-agent")
        (other / "values.yaml").write_text("")
        (other / "templates/agent.yaml").write_text(
            '{{ include "aegis.sidecar" (list .Subcharts.aegis (toYaml .Values.workload)) }}'
        )

    def run(self, *arguments, values=None):
        command, text = ["helm", *arguments], json.dumps(values)
        said = {"capture_output": True, "text": True}
        return subprocess.run(command, input=text, env=self.env, check=False, **said)

    def template(self, values, release="billing"):
        chart = "example-agent" if "aegis" in values else "aegis"
        chart = self.charts / ("any-agent" if "workload" in values else chart)
        return self.run("template", release, chart, "-n", NAMESPACE, "-f", "-", values=values)

    def render(self, values, **keywords):
        done = self.template(values, **keywords)
        assert done.returncode == 0, done.stderr
        return Release(filter(None, yaml.safe_load_all(done.stdout)))


class Release(list):
    def one(self, *kinds, name=None):
        found = [it for it in self if it["kind"] in kinds]
        [found] = [it for it in found if name in (None, it["metadata"]["name"])]
        return found

    @property
    def pod(self):
        """As its controller would make it."""
        spec = self.one("Deployment", "StatefulSet", "Job", "CronJob")["spec"]
        pod = copy.deepcopy(spec.get("jobTemplate", {"spec": spec})["spec"]["template"])
        for claim in spec.get("volumeClaimTemplates", []):
            name = claim["metadata"]["name"]
            volume = {"name": name, "persistentVolumeClaim": {"claimName": f"{name}-0"}}
            pod["spec"]["volumes"].append(volume)
        pod["metadata"]["name"] = "pod-0"
        return {"apiVersion": "v1", "kind": "Pod", **pod}

    @property
    def container(self):
        spec = self.pod["spec"]
        return spec.get("initContainers", spec["containers"])[0]

    @property
    def volumes(self):
        return {volume["name"]: volume for volume in self.pod["spec"]["volumes"]}

    @property
    def config(self):
        source = self.volumes["aegis-config"]["projected"]["sources"][-1]["configMap"]
        return tomllib.loads(self.one("ConfigMap", name=source["name"])["data"]["aegis.toml"])


@pytest.fixture(scope="module")
def helm(tmp_path_factory):
    return Helm(tmp_path_factory.mktemp("helm"))


def fields(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture(scope="module")
def dry_run(cluster):
    """In a namespace that admits only restricted pods. The PodMonitor's definition is our own, and
    has just the fields that the chart uses."""
    text = {"type": "string"}
    endpoint = fields(port=text, path=text, scheme=text, interval=text)
    spec = fields(
        selector=fields(matchLabels={"type": "object", "additionalProperties": text}),
        podMetricsEndpoints={"type": "array", "items": endpoint},
    )
    version = {"name": "v1", "served": True, "storage": True}
    definition = {
        "metadata": {"name": "podmonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "PodMonitor", "plural": "podmonitors"},
            "versions": [{**version, "schema": {"openAPIV3Schema": fields(spec=spec)}}],
        },
    }
    path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    status, reply = cluster.send("POST", path, definition)
    assert status == 201, reply
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.create("namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
    cluster.create(f"namespaces/{NAMESPACE}/serviceaccounts", {"metadata": {"name": "default"}})

    def dry_run(item):
        group = "api" if item["apiVersion"] == "v1" else "apis"
        plural = re.sub("y$", "ie", item["kind"].lower()) + "s"
        path = f"/{group}/{item['apiVersion']}/namespaces/{NAMESPACE}/{plural}"
        status, reply = cluster.send("POST", f"{path}?dryRun=All&fieldValidation=Strict", item)
        return status, reply.decode()

    monitor = {"apiVersion": "monitoring.coreos.com/v1", "kind": "PodMonitor"}
    eventually(lambda: dry_run({**monitor, "metadata": {"name": "first"}})[0] == 201)
    return dry_run


VARIANTS = {
    "default": {},
    "ephemeral": {**NO_VOLUME, "ephemeral": True},
    "replicas": {**FLEET, **WATCHED, "replicas": 3},
    "hub": {**FLEET, **WATCHED, "role": "hub", "persistence": {}},
    "hub-without-volume": {**FLEET, "role": "hub"},
    "every-value": {
        **LONE,
        "config": 'listen = "[::]:8080"\nadmin_listen = "[::]:8081"\n' + TLS + VAULT,
        "image": {"repository": "team/aegis", "tag": "2", "pullPolicy": "Always"},
        "files": {"ca.pem": "a\nb\n"},
        "secrets": ["one", "2"],
        "persistence": {"size": "1Ti", "storageClass": "fast"},
        "resources": {"limits": {"cpu": 2, "memory": 4_000_000_000}},
        "securityContext": {"runAsUser": 1_000_680_000, "runAsGroup": None},
        "podLabels": {"team": "risk"},
        "podAnnotations": {"note": "true"},
        "podSpec": {"nodeSelector": {"disk": "ssd"}, "securityContext": {"fsGroup": 1_000_680_000}},
        "networkPolicy": {"enabled": True, "agents": [], "egress": [{"ports": [{"port": 53}]}]},
        "podMonitor": {"enabled": True, "labels": {"a": "b"}, "endpoint": {"interval": "15s"}},
    },
    "example": {"aegis": {}},
    "example-in-a-fleet": {
        "replicas": 20,
        "aegis": FLEET | WATCHED | {"policies": {"payments.cedar": PERMIT}},
    },
    "stateful-set": beside(LONE | WATCHED),
    "stateful-set-in-a-fleet": beside({**FLEET, "persistence": {}}, replicas=3),
    "job": beside(FLEET, "Job", parallelism=5),
    "cron-job": beside(LONE, "CronJob", concurrencyPolicy="Forbid"),
    "vault": beside({"config": VAULT}, pod={"automountServiceAccountToken": False}),
}


@pytest.mark.parametrize("chart", ["aegis", "example-agent"])
def test_helm_lint_passes(helm, chart):
    done = helm.run("lint", "--strict", helm.charts / chart)
    assert done.returncode == 0 and "fail" not in done.stderr.lower(), done.stdout + done.stderr


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cluster_accepts(helm, dry_run, variant):
    release = helm.render(VARIANTS[variant])
    for item in [*release, release.pod]:
        status, reply = dry_run(item)
        assert status == 201, reply

    labels = release.pod["metadata"]["labels"].items()
    ports = {port["name"]: port["containerPort"] for port in release.container["ports"]}
    assert release.config["admin_listen"].endswith(f":{ports['aegis-admin']}")
    assert "aegis" not in ports or release.config["listen"].endswith(f":{ports['aegis']}")
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert release.container[probe]["httpGet"]["port"] == ports["aegis-admin"]
    assert release.container["securityContext"]["readOnlyRootFilesystem"]
    for item in release:
        match item:
            case {"kind": "Service", "spec": spec}:
                assert spec["selector"].items() <= labels
                assert {port["targetPort"]: port["port"] for port in spec["ports"]} == ports
            case {"kind": "PodMonitor", "spec": spec}:
                assert spec["selector"]["matchLabels"].items() <= labels
                assert spec["podMetricsEndpoints"][0]["port"] in ports
            case {"kind": "NetworkPolicy", "spec": spec}:
                assert spec["podSelector"]["matchLabels"].items() <= labels
                assert all(rule["from"] for rule in spec["ingress"])


def test_the_dry_run_is_strict(helm, dry_run):
    release = helm.render(WATCHED)
    for item in release.one("StatefulSet"), release.one("PodMonitor"):
        status, reply = dry_run({**item, "spec": {**item["spec"], "replicaz": 1}})
        assert status == 400 and "replicaz" in reply
    pod = release.pod
    del pod["spec"]["containers"][0]["securityContext"]
    assert dry_run(pod)[0] == 403


def test_the_longest_release_name_fits(helm, dry_run):
    release = helm.render({}, release="1." + "b" * 51)
    assert len(release.one("StatefulSet")["metadata"]["name"]) == 52
    assert {dry_run(item)[0] for item in release} == {201}


SECRET = {"secrets": ["keys"]}
MOUNTED = {"name": "a", "secret": {"secretName": "keys"}}
CLAIMED = {"name": "a", "persistentVolumeClaim": {"claimName": "billing-aegis-data"}}
ELSEWHERE = {"name": "billing", "namespace": "other"}
OWN_TOKEN = {
    "automountServiceAccountToken": False,
    "volumes": [{"name": "a", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}],
}
REFUSALS = [
    (NO_VOLUME, "ephemeral=true"),
    ({**NO_VOLUME, "config": POSTGRES}, "ephemeral=true"),
    ({**FLEET, "config": SHIPPING}, "ephemeral=true"),
    ({**FLEET, "volumeMounts": []}, "must outlive the pod"),
    ({"ephemeral": True}, "persistence.enabled=false"),
    ({"replicas": 2}, "give the config [postgres]"),
    ({**NO_VOLUME, "ephemeral": True, "replicas": 2}, "give the config [postgres]"),
    ({"role": "hub", "config": POSTGRES}, "the hub needs"),
    ({**FLEET, "role": "hub", "replicas": 2}, "one hub"),
    ({"config": "mode = shadow"}, "not TOML"),
    ({"config": 'data_dir = "data"'}, "remove `data_dir`"),
    ({"config": 'listen = "127.0.0.1:7070"'}, "agents come from other pods"),
    ({"config": 'admin_listen = "localhost:7071"'}, "probes come to the pod's address"),
    ({"config": 'listen = "0.0.0.0:0"'}, "a fixed port"),
    ({"config": 'http.drain_timeout = "soon"'}, "http.drain_timeout"),
    ({**LONE, "config": "[bundle]"}, "policies would be ignored"),
    ({"replicaCount": 2}, "replicaCount"),
    ({"policies": {"main.txt": PERMIT}}, "main.txt"),
    ({"aegis": {"role": "standalone"}}, "role: sidecar"),
    (beside({"replicas": 2}), "set them in your workload"),
    (beside({}, replicas=2), "give the config [postgres]"),
    (beside({}, "Job", parallelism=2), "give the config [postgres]"),
    (beside({}, "CronJob"), "concurrencyPolicy: Forbid"),
    (beside({}, "Deployment"), "Recreate"),
    (beside({"config": POSTGRES}, "Deployment", replicas=2), "cannot share a volume"),
    (beside({}, "DaemonSet"), "takes one Deployment"),
    (beside({}, pod={"shareProcessNamespace": True}), "shareProcessNamespace"),
    (beside({"config": VAULT}), "automountServiceAccountToken: false"),
    (beside({}, agent={"volumeMounts": [{"name": "aegis-data"}]}), "the volume aegis-data"),
    (beside(SECRET, agent={"envFrom": [{"secretRef": {"name": "keys"}}]}), "the Secret keys"),
    (beside(SECRET, pod={"volumes": [{"secret": {"secretName": "keys"}}]}), "the Secret keys"),
    (beside({"secrets": ["billing"]}, agent={"env": LONE["env"]}), "the Secret billing"),
    (beside(LONE, agent={"envFrom": [{"secretRef": {"name": "billing"}}]}), "has all of it"),
    (beside({"volumes": [MOUNTED]}, pod={"volumes": [MOUNTED | {"name": "b"}]}), "the Secret keys"),
    (beside({"config": VAULT}, pod=OWN_TOKEN), "an audience of its own"),
    (beside({"config": f'upstreams.a.token_file = "{ACCOUNT}/token"'}), "automountService"),
    (beside({}, pod={"volumes": [CLAIMED]}), "the claim billing-aegis-data"),
    (beside({}) | {"workload": workload() | {"metadata": ELSEWHERE}}, "release's namespace"),
    ({**FLEET, "volumes": [{"name": "shipped", "emptyDir": {}}]}, "must outlive the pod"),
    ({"config": 'postgres.url_env = "URL"'}, "needs [keys]"),
]


@pytest.mark.parametrize(("values", "advice"), REFUSALS, ids=[it for _, it in REFUSALS])
def test_the_chart_refuses(helm, values, advice):
    done = helm.template(values)
    assert done.returncode != 0 and advice in done.stderr, done.stderr


def test_a_sidecar_starts_first_and_leaves_the_agent_as_it_is(helm):
    own = {
        "initContainers": [{**CONTAINER, "name": "setup"}],
        "volumes": [{"name": "cache", "emptyDir": {}}],
        "securityContext": {"fsGroup": 0},
        "automountServiceAccountToken": False,
    }
    agent = {"env": [*LONE["env"], {"name": "GREETING", "value": "yes"}]}
    release = helm.render(beside({**LONE, **SECRET, "config": VAULT}, pod=own, agent=agent))
    pod = release.pod["spec"]
    assert pod["containers"] == [CONTAINER | agent]
    assert pod["initContainers"] == [release.container, *own["initContainers"]]
    assert (release.container["name"], release.container["restartPolicy"]) == ("aegis", "Always")
    assert pod["securityContext"]["fsGroup"] == 0 and "cache" in release.volumes
    assert release.config["listen"] == "127.0.0.1:7070"
    assert ACCOUNT in [mount["mountPath"] for mount in release.container["volumeMounts"]]


def test_only_what_is_read_at_a_start_replaces_the_pods(helm):
    before = helm.render(beside(LONE)).pod
    assert helm.render(beside({**LONE, "policies": {"other.cedar": PERMIT}})).pod == before
    for change in {"config": AGENT + 'mode = "shadow"'}, {"files": {"ca.pem": "new"}}:
        assert helm.render(beside(LONE | change)).pod != before


@pytest.mark.parametrize(
    ("values", "seconds"),
    [
        ({}, 5 + 25 + 25),
        ({"config": 'http.drain_timeout = "2m 500ms"'}, 5 + 121 + 25),
        ({"podSpec": {"terminationGracePeriodSeconds": 10}}, 5 + 25 + 25),
        (beside({}), 30 + 25 + 25),
        (beside({}, pod={"terminationGracePeriodSeconds": 300}), 300 + 25 + 25),
    ],
)
def test_the_grace_period_covers_a_stop(helm, values, seconds):
    assert helm.render(values).pod["spec"]["terminationGracePeriodSeconds"] == seconds


@pytest.mark.parametrize(
    ("values", "ports"),
    [({}, [7070, 7071]), ({**FLEET, "role": "hub"}, [7071]), ({"role": "sidecar"}, [7071])],
)
def test_the_network_policy_opens_each_listener_to_its_own_peers(helm, values, ports):
    peers = {7070: {"podSelector": {}}, 7071: PROMETHEUS}
    assert helm.render(values | WATCHED).one("NetworkPolicy")["spec"]["ingress"] == [
        {"from": [peers[port]], "ports": [{"port": port}]} for port in ports
    ]


def test_probes_and_scrapes_follow_admin_tls(helm):
    release = helm.render({**WATCHED, "config": TLS})
    assert release.container["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
    assert release.one("PodMonitor")["spec"]["podMetricsEndpoints"][0]["scheme"] == "https"


def project(folder, files):
    """As the kubelet does: links through `..data`, which is swapped."""
    version = folder / f"..{len(list(folder.iterdir()))}-{os.urandom(4).hex()}"
    version.mkdir()
    for name, text in files.items():
        (version / name).write_text(text)
        (version / name).chmod(0o440)
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")


class Pod(Gateway):
    """The gateway's container as a process. Its mounts are folders, which its config and variables
    are pointed at, and its listeners are on loopback. Nothing else is changed."""

    def __init__(self, folder, claims, release, secrets):
        super().__init__(folder)
        self.release, self.secrets, self.container = release, secrets, release.container
        self.mounts = {}
        for mount in self.container["volumeMounts"]:
            claim = release.volumes[mount["name"]].get("persistentVolumeClaim")
            place = claims / claim["claimName"] if claim else folder / mount["name"]
            place.mkdir(parents=True, exist_ok=True)
            self.mounts[mount["mountPath"]] = place
        self.update(release)

    def moved(self, path):
        [mount] = [it for it in self.mounts if Path(path).is_relative_to(it)]
        return str(self.mounts[mount] / Path(path).relative_to(mount))

    def update(self, release):
        for name, volume in release.volumes.items():
            files = {}
            for source in volume.get("projected", {"sources": [volume]})["sources"]:
                if "secret" in source:
                    files |= self.secrets[source["secret"]["name"]]
                elif "configMap" in source:
                    files |= release.one("ConfigMap", name=source["configMap"]["name"])["data"]
            if text := files.get("aegis.toml"):
                text = re.sub(r'(?m)^(\w*listen) = ".*"', r'\1 = "127.0.0.1:0"', text)
                paths = r'(?<=")/(etc|var|mnt)/[^"]*'
                files["aegis.toml"] = re.sub(paths, lambda it: self.moved(it[0]), text)
            if files:
                project(self.folder / name, files)

    def start(self):
        self.env = {}
        for variable in self.container["env"]:
            value = variable.get("value")
            if value is None:
                source = variable["valueFrom"]["secretKeyRef"]
                value = self.secrets[source["name"]][source["key"]]
            self.env[variable["name"]] = self.moved(value) if value.startswith("/") else value
        log = self.folder / "log"
        with log.open("w") as stderr:
            command = [os.environ["AEGIS"], *self.container["args"]]
            self.process = subprocess.Popen(command, cwd=self.folder, env=self.env, stderr=stderr)

        def listening():
            assert self.process.poll() is None, log.read_text()
            lines = log.read_text().split("\n")[:-1]
            return [json.loads(line) for line in lines if '"listening"' in line]

        line = eventually(listening)[0]
        self.address, self.admin = line["listen"], line["admin_listen"]
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert self.probe(self.container[probe]["httpGet"]["path"])[0] == 200

    def cli(self, *arguments):
        """As `kubectl exec` runs it."""
        command = [os.environ["AEGIS"], *arguments]
        return subprocess.check_output(command, cwd=self.folder, env=self.env, text=True)

    def wrote_only_where_it_may(self):
        read_only = [it["name"] for it in self.container["volumeMounts"] if it.get("readOnly")]
        entries = [entry for name in read_only for entry in (self.folder / name).iterdir()]
        mounted = {place.name for place in self.mounts.values()}
        return {entry.name for entry in self.folder.iterdir()} <= {"log", *mounted} and all(
            entry.is_symlink() or entry.name.startswith("..") for entry in entries
        )


@pytest.fixture
def run(tmp_path):
    pods = []

    def run(release, **secrets):
        folder, secrets = tmp_path / f"pod-{len(pods)}", {"billing": {"token": TOKEN}, **secrets}
        pods.append(pod := Pod(folder, tmp_path / "claims", release, secrets))
        stack.callback(pod.stop)
        pod.start()
        return pod

    with ExitStack() as stack:
        yield run
    assert all(pod.wrote_only_where_it_may() for pod in pods)


def test_the_default_values_serve_and_admit_nobody(helm, run):
    pod = run(helm.render({}))
    assert pod.write_as(TOKEN)[0] == 401
    assert pod.metric("aegis_trace_writable") == 1


@pytest.mark.parametrize(("values", "status"), [({}, 200), (VARIANTS["ephemeral"], 404)])
def test_memory_outlives_a_pod_that_has_a_volume(helm, run, values, status):
    release = helm.render(LONE | values)
    first = run(release)
    assert first.write_as(TOKEN)[0] == 200
    first.stop()
    assert run(release).send("GET", "/v1/memory/profile/k")[0] == status


def test_a_running_pod_takes_up_a_new_policy_file(helm, run):
    pod = run(helm.render({**LONE, "policies": {}}))
    assert pod.write_as(TOKEN)[0] == 403
    pod.update(helm.render(LONE))
    eventually(lambda: pod.write_as(TOKEN)[0] == 200)


def test_the_example_judges_calls_and_adds_the_secret(helm, run, payments):
    config = EXAMPLE["config"].replace("https://pay.internal", payments.url)
    secrets = {"billing-gateway": {"pay.token": "the-upstream-key"}}
    pod = run(helm.render({"aegis": {"config": config}}), **secrets)
    headers = {"content-type": "application/json"}
    for amount, status in (20, 200), (900, 403):
        assert pod.send("POST", "/pay/refunds", {"amount": amount}, headers=headers)[0] == status
    [(_, sent, _)] = payments.seen
    assert sent["authorization"] == "Bearer the-upstream-key"


def test_a_sidecar_a_gateway_and_the_hub_are_one_fleet(helm, run):
    variants = ("example-in-a-fleet", "replicas", "hub")
    releases = [helm.render(VARIANTS[variant]) for variant in variants]
    with Postgres() as postgres, ExitStack() as stack:
        master = base64.b64encode(os.urandom(32)).decode()
        secret = {"master.key": master, "postgres.url": postgres.fresh()}
        sidecar, gateway, hub = (run(release, fleet=secret) for release in releases)
        for pod in sidecar, gateway, hub:
            stack.callback(pod.stop)
        assert sidecar.write_as(TOKEN)[0] == 200
        assert gateway.send("GET", "/v1/memory/profile/k")[0] == 200
        assert [pod.write_as(TOKEN)[0] for pod in (gateway, sidecar)] == [200, 429]

        sidecar.stop()
        shutil.rmtree(sidecar.mounts["/var/lib/aegis"])
        states = ["running", "running", "sealed"]
        listing = ("fleet", "list", "--all")
        eventually(lambda: sorted(row["state"] for row in hub.rows(*listing)) == states)
        hub.cli("fleet", "verify")


def test_the_image_is_built_from_all_that_the_binary_embeds():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    kept = [path for line in lines if line.startswith("!") for path in ROOT.glob(line[1:])]
    manifest = tomllib.loads((ROOT / "Cargo.toml").read_text())
    needed = [ROOT / f"benches/{bench['name']}.rs" for bench in manifest["bench"]]
    needed += [ROOT / it.get("path", f"tests/{it['name']}/main.rs") for it in manifest["test"]]
    for source in set((ROOT / "src").rglob("*.rs")) - set((ROOT / "src").rglob("tests/*")):
        embedded = re.findall(r'include_\w+!\(\s*(?:concat!\(\s*)?"([^"]+)"', source.read_text())
        needed += [source.parent / path for path in embedded]
    for path in needed:
        assert any(path.resolve().is_relative_to(it.resolve()) for it in kept), path

    package = manifest["package"]
    assert f"FROM rust:{package['rust-version']}-" in (ROOT / "Dockerfile").read_text()
    chart = yaml.safe_load((ROOT / "charts/aegis/Chart.yaml").read_text())
    assert chart["appVersion"] == package["version"]
