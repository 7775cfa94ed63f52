"""Real servers for integration tests. Each listens on loopback only and uses its own temporary configuration."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.processes import find_free_port, wait_until


def require_program(name):
    """Return the path of an executable, or skip the test if it is not installed."""
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(f"{name} is not installed")


@contextmanager
def run_server(directory, *command, port=None, env=None):
    """Run `command` for the duration of the `with` block, first waiting until `port` accepts connections."""
    with (directory / f"{Path(command[0]).name}.log").open("a") as log_file:
        process = subprocess.Popen(list(map(str, command)), stdout=log_file, stderr=log_file, env=env, cwd=directory)
    try:
        wait_until(lambda: not port or process.poll() is not None or _is_listening(port), 60)
        assert process.poll() is None, Path(log_file.name).read_text()
        yield
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def create_key_pair(path):
    subprocess.run([require_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path


@contextmanager
def run_sshd(directory):
    """Run an SSH server, and yield the `ssh` options that connect to it."""
    port = find_free_port()
    host_key = create_key_pair(directory / "host")
    user_key = create_key_pair(directory / "user")
    with suppress(OSError):
        Path("/run/sshd").mkdir(exist_ok=True)  # sshd requires this directory when run as root
    options = [
        f"-oListenAddress=127.0.0.1:{port}",
        f"-oHostKey={host_key}",
        f"-oAuthorizedKeysFile={user_key}.pub",
        "-oPidFile=none",
        "-oStrictModes=no",
        "-oPasswordAuthentication=no",
        "-oUsePAM=yes",
        f"-oSetEnv=XDG_CACHE_HOME={directory}",
    ]
    (directory / "known_hosts").write_text(f"[127.0.0.1]:{port} {Path(f'{host_key}.pub').read_text()}")
    with run_server(directory, require_program("sshd"), "-D", "-e", "-f/dev/null", *options, port=port):
        yield ["-F/dev/null", f"-p{port}", f"-i{user_key}", f"-oUserKnownHostsFile={directory}/known_hosts"]


@contextmanager
def run_slurm(directory):
    """Run a two-node Slurm cluster, and yield the environment variables that its clients need."""
    ports = [find_free_port() for _ in range(3)]
    user = getpass.getuser()
    (directory / "munge.key").write_bytes(os.urandom(128))
    (directory / "munge.key").chmod(0o600)
    (directory / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={socket.gethostname().partition(".")[0]}(127.0.0.1)
        SlurmctldPort={ports[0]}
        SlurmUser={user}
        SlurmdUser={user}
        AuthInfo=socket={directory}/munge.socket,cred_expire=10
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        StateSaveLocation={directory}/state
        SlurmdSpoolDir={directory}/spool-%n
        SlurmctldPidFile={directory}/controller.pid
        SlurmdPidFile={directory}/%n.pid
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        MailProg=/bin/true
        SchedulerParameters=sched_interval=2,batch_sched_delay=0
        NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
        NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
        PartitionName=main Nodes=n1,n2 Default=YES State=UP
    """)
    client_environment = {"SLURM_CONF": str(directory / "slurm.conf")}
    environment = os.environ | client_environment
    munge_options = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
    munge_options.append(f"--socket={directory}/munge.socket")
    with ExitStack() as stack:
        stack.enter_context(run_server(directory, require_program("munged"), "-F", "--force", *munge_options))
        wait_until((directory / "munge.socket").exists)
        stack.enter_context(run_server(directory, require_program("slurmctld"), "-D", port=ports[0], env=environment))
        for node in ("n1", "n2"):
            stack.enter_context(run_server(directory, require_program("slurmd"), "-D", "-N", node, env=environment))
        stack.callback(subprocess.run, ["scancel", "--signal=KILL", "--full", f"--user={user}"], env=environment)
        yield client_environment


@contextmanager
def run_kubernetes(directory):
    """Run a Kubernetes API server with no nodes, and yield the environment variables that `kubectl` needs."""
    api_port, etcd_port, peer_port = (find_free_port() for _ in range(3))
    key_command = [require_program("openssl"), "genrsa", "-out", directory / "accounts.key"]
    subprocess.run(key_command, check=True, capture_output=True)
    (directory / "tokens.csv").write_text("test-token,tester,1,system:masters\n")
    (directory / "kubeconfig").write_text(f"""
        clusters:
        - {{name: a, cluster: {{server: "https://127.0.0.1:{api_port}", certificate-authority: certs/apiserver.crt}}}}
        users: [{{name: a, user: {{token: test-token}}}}]
        contexts: [{{name: a, context: {{cluster: a, user: a}}}}]
        current-context: a
    """)
    etcd_options = [
        f"--listen-client-urls=http://127.0.0.1:{etcd_port}",
        f"--advertise-client-urls=http://127.0.0.1:{etcd_port}",
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        f"--initial-advertise-peer-urls=http://127.0.0.1:{peer_port}",
        f"--initial-cluster=default=http://127.0.0.1:{peer_port}",
    ]
    api_options = [
        f"--etcd-servers=http://127.0.0.1:{etcd_port}",
        f"--secure-port={api_port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certs",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-account-issuer=test",
        "--token-auth-file=tokens.csv",
        "--disable-admission-plugins=ServiceAccount",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    environment = {"KUBECONFIG": str(directory / "kubeconfig"), "KUBECACHEDIR": str(directory / "cache")}
    readiness_command = [require_program("kubectl"), "get", "namespace", "default"]

    def is_ready():
        return subprocess.run(readiness_command, env=os.environ | environment, capture_output=True).returncode == 0

    with (
        run_server(directory, require_program("etcd"), *etcd_options, port=etcd_port),
        run_server(directory, require_program("kube-apiserver"), *api_options, port=api_port),
    ):
        wait_until(is_ready, 60)
        yield environment


@contextmanager
def run_gcs_emulator(directory):
    """Serve gs://test, and yield an environment in which clients have no real credentials and no other endpoint."""
    port = find_free_port()
    address = f"127.0.0.1:{port}"
    options = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=test", "--quiet"]
    with run_server(directory, sys.executable, "-m", "gcp_storage_emulator", "start", *options, port=port):
        yield {
            **dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{address}"),
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address),
            **dict.fromkeys(["HOME", "CLOUDSDK_CONFIG"], str(directory)),
            "GOOGLE_APPLICATION_CREDENTIALS": str(directory / "none.json"),
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "NO_GCE_CHECK": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        }
