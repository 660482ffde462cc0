"""The Kubernetes recipe, on a real API server with its controllers of Jobs and disruptions.

There is no kubelet, and so no container or pod network. `Kubelet` stands in for it, and runs each
pod's command as a process on loopback. `make test-kubernetes` installs the servers.
"""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from harness import ROOT, free_port, until
from kept_jobs import toy_script
from runner import STORE_SERVER
from spare_jobs import TRAIN

pytestmark = pytest.mark.skipif(not shutil.which("kube-apiserver"), reason="needs Kubernetes")

KUBECONFIG = """
apiVersion: v1
kind: Config
current-context: test
clusters: [{name: test, cluster: {server: "https://127.0.0.1:%d", certificate-authority: certs/apiserver.crt}}]
users: [{name: test, user: {token: test}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
"""


@pytest.fixture
def kubectl(run):
    etcd, peers, port = (f"http://127.0.0.1:{free_port()}", free_port(), free_port())
    key = ec.generate_private_key(ec.SECP256R1())
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    (run.folder / "key").write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    (run.folder / "tokens").write_text("test,test,test,system:masters\n")
    (run.folder / "config").write_text(KUBECONFIG % port)

    def kubectl(*words, check=True, **options):
        command = ["kubectl", "--kubeconfig=config", "--cache-dir=cache", *words]
        options |= {"capture_output": True, "text": True, "timeout": 60}
        done = subprocess.run(command, cwd=run.folder, **options)
        assert not (check and done.returncode), done.stderr
        return done

    flags = f"--listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls=http://127.0.0.1:{peers}"
    servers = [run.start("etcd", *flags.split())]
    flags = f"""--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
        --cert-dir=certs --token-auth-file=tokens --endpoint-reconciler-type=none --service-account-issuer=test
        --service-account-key-file=key --service-account-signing-key-file=key
        --disable-admission-plugins=ServiceAccount --service-cluster-ip-range=10.78.0.0/24"""
    servers.append(run.start("kube-apiserver", *flags.split()))
    until(
        lambda: kubectl("get", "--raw=/readyz", check=False).stdout == "ok",
        lambda: servers[1].output,
    )
    flags = "--kubeconfig=config --controllers=job,disruption --leader-elect=false --secure-port=0"
    servers.append(run.start("kube-controller-manager", *flags.split()))
    yield kubectl
    for server in servers:
        server.kill_all()


class Kubelet:
    """Gives each of the Job's pods a node of its own, runs it, and reports its status."""

    def __init__(self, run, kubectl, port):
        self.run, self.kubectl, self.port, self.jobs, self.told = run, kubectl, port, {}, {}

    def local(self, name, words):
        changes = {"train-rendezvous:29400": f"127.0.0.1:{self.port}", "=gpu": "=1", "/tmp/": name}
        for old, new in changes.items():
            words = [word.replace(old, new) for word in words]
        return words

    def create(self, kind, name, **fields):
        record = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("create", "-f-", input=json.dumps(record))

    def sync(self):
        for pod in json.loads(self.kubectl("get", "pods", "-lpart=node", "-ojson").stdout)["items"]:
            name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]
            if name not in self.jobs:
                self.create("Node", name)
                self.create("Binding", name, target={"kind": "Node", "name": name})
                self.jobs[name] = self.run.start(
                    *self.local(name, container["command"] + container["args"])
                )
            job, is_deleted = self.jobs[name], "deletionTimestamp" in pod["metadata"]
            probe = self.local(name, container["readinessProbe"]["exec"]["command"])
            is_ready = not subprocess.run(
                probe, cwd=self.run.folder, capture_output=True
            ).returncode
            code = job.process.poll()
            told, self.told[name] = self.told.get(name), (code, is_ready, is_deleted)
            if told == self.told[name]:
                continue
            if is_deleted and code is None:
                job.send(signal.SIGTERM)
            phase = {None: "Running", 0: "Succeeded"}.get(code, "Failed")
            ready = {"type": "Ready", "status": str(is_ready and code is None)}
            patch = json.dumps({"status": {"phase": phase, "conditions": [ready]}})
            self.kubectl("patch", "pod", name, "--subresource=status", "-p", patch)
            if is_deleted and code is not None:
                self.kubectl("delete", "pod", name, "--force", "--wait=false")

    def until(self, condition, what):
        return until(lambda: self.sync() or condition(), what)


def test_two_nodes_that_are_drained_at_once_are_replaced_in_turn(run, kubectl):
    toy_script(run, TRAIN)
    server = run.start(sys.executable, "-c", STORE_SERVER, "127.0.0.1", port := free_port())
    recipe = ROOT / "examples" / "kubernetes_spares.yaml"
    assert kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", recipe).stderr == ""
    kubelet = Kubelet(run, kubectl, port)

    def saying(text):
        return [name for name, job in kubelet.jobs.items() if text in job.output]

    kubelet.until(lambda: len(saying("attempt 0 trains")) == 3, "the first attempt")
    drained = saying("attempt 0 trains")[:2]
    drain = run.start(
        "kubectl",
        "--kubeconfig=config",
        "--cache-dir=cache",
        "drain",
        "--delete-emptydir-data",
        *drained,
    )
    kubelet.until(
        lambda: len(saying("attempt 2 trains")) == 3 and drain.has_ended(), lambda: drain.output
    )
    drain.ends(0).says("would violate the pod's disruption budget")
    (run.folder / "finish").touch()

    def status():
        return json.loads(kubectl("get", "job", "train", "-ojson").stdout)["status"]

    kubelet.until(lambda: "completionTime" in status(), status)
    assert "failed" not in status() and len(saying("\nequal\n")) == 3
    for name, job in kubelet.jobs.items():
        job.ends(143 if name in drained else 0).never_says("repeated")
    server.kill_all()
