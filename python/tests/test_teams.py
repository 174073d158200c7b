"""A team's credential and TLS, through Python's settings."""

import subprocess
import sys

import pytest

import kvmesh


@pytest.fixture
def tls(tmp_path):
    """Certificates that are made as the manual says."""

    def certify(name, *more):
        curve = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        command = ["openssl", "req", "-x509", *curve, *files, *more]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    certify("ca")
    extensions = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=DNS:kvmesh"]
    certify("tls", "-CA", "ca.crt", "-CAkey", "ca.key", *extensions)
    files = {"tls_cert": "tls.crt", "tls_key": "tls.key", "tls_ca": "ca.crt"}
    return {field: tmp_path / name for field, name in files.items()} | {"tls_name": "kvmesh"}


def test_a_team_uses_and_lends_within_its_prefix_over_tls(tls):
    with kvmesh.LocalCluster("4MiB", token="root", **tls) as cluster:
        variables = {f"KVMESH_{field.upper()}": str(value) for field, value in tls.items()}
        variables |= {"KVMESH_TOKEN": "root", "KVMESH_MASTER": cluster.address}
        command = [sys.executable, "-m", "kvmesh", "credential", "create", "--namespace", "a"]
        team = tls | {"token": subprocess.check_output(command, env=variables, text=True)}

        lending = {"memory": "2MiB", "team": "a"}
        with kvmesh.Client(cluster.address, namespace="a/m", **lending, **team) as own:
            assert own.put("key", b"value")
            with cluster.connect(namespace="a/m", transport="tcp") as root:
                assert root.get("key") == b"value"
            with pytest.raises(kvmesh.DeniedError, match="outside its prefix"):
                own.with_options(namespace="b").get("key")
        with pytest.raises(kvmesh.DeniedError, match="requires TLS"):
            kvmesh.Client(cluster.address, token="root")
