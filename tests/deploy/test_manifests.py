"""Checks the KubeRay manifests against the operator's own schemas and against Outrider's options."""

import math
import re
import shlex
from functools import cache
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.serve.schema import ServeApplicationSchema

from outrider.cli import train
from outrider.cli.flags import given_options
from outrider.cli.parser import Parser
from outrider.cli.run_batch import add_arguments
from outrider.core.service_options import BatchOptions, ServerOptions
from outrider.core.train_options import TrainOptions
from outrider.deploy.serve import DEPLOYMENT_NAME

FOLDER = Path(__file__).parents[2] / "deploy" / "kuberay"
NAMES = [f"{kind}-{device}" for kind in ("raycluster", "rayservice", "rayjob") for device in ("cpu", "gpu")]


def load(name):
    return yaml.safe_load((FOLDER / f"{name}.yaml").read_text())


def closed(schema):
    """Makes a schema reject unknown fields, which Kubernetes would silently drop."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    for child in [*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(child, dict):
            closed(child)
    return schema


@cache
def validator(shared, kind):
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    crd = yaml.load((shared / "kuberay" / f"ray.io_{kind.lower()}s.yaml").read_text(), loader)
    [version] = [version for version in crd["spec"]["versions"] if version["name"] == "v1"]
    return jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))


@pytest.mark.parametrize("name", [*NAMES, "rayjob-train-cpu", "rayjob-train-gpu"])
def test_each_manifest_fits_its_schema(shared, name):
    manifest = load(name)
    check = validator(shared, manifest["kind"]).validate
    check(manifest)
    assert manifest["apiVersion"] == "ray.io/v1" and len(manifest["metadata"]["name"]) <= 47

    spec = manifest["spec"]
    cluster = spec.get("rayClusterConfig") or spec.get("rayClusterSpec") or spec
    assert cluster["rayVersion"] == ray.__version__
    cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["imag"] = "misspelt"
    with pytest.raises(jsonschema.ValidationError, match="imag"):
        check(manifest)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_grace_periods_cover_the_drain_time(device):
    spec = load(f"rayservice-{device}")["spec"]
    [application] = yaml.safe_load(spec["serveConfigV2"])["applications"]
    options = ServerOptions(**application["args"])
    cluster = spec["rayClusterConfig"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    periods = [group["template"]["spec"]["terminationGracePeriodSeconds"] for group in groups]
    assert min(*periods, spec["rayClusterDeletionDelaySeconds"]) > options.drain_s
    for period, group in zip(periods, groups, strict=True):
        variables = {item["name"]: item.get("value") for item in group["template"]["spec"]["containers"][0]["env"]}
        assert options.drain_s < float(variables.get("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", 30)) < period


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_rollout_has_a_spare_pod_for_its_new_replica(device):
    spec = load(f"rayservice-{device}")["spec"]
    [application] = yaml.safe_load(spec["serveConfigV2"])["applications"]
    [deployment] = ServeApplicationSchema(**application).deployments
    most = ServerOptions(**application["args"]).max_replicas
    spare = spec["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplicas"] - most
    assert deployment.name == DEPLOYMENT_NAME and spare == math.ceil(deployment.max_surge_percent * most / 100) == 1


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_jobs_command_is_valid_and_has_a_worker_for_each_engine(device):
    spec = load(f"rayjob-{device}")["spec"]
    parser = Parser()
    add_arguments(parser)
    program, command, *arguments = shlex.split(spec["entrypoint"])
    options = BatchOptions(**given_options(parser.parse_args(arguments), BatchOptions))
    assert (program, command) == ("outrider", "run-batch")
    assert options.replicas == spec["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]
    # KubeRay would retry after any exit status, so the command retries by itself.
    assert spec["backoffLimit"] == 0 and options.max_attempts > 1


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_training_job_fits_the_service_once_that_records(device):
    service = load(f"rayservice-{device}")
    config = service["spec"]["serveConfigV2"]
    assert yaml.safe_load(config)["applications"][0]["args"].get("record_answers") is None
    [application] = yaml.safe_load(re.sub(r"(?m)^( +)# (?=\w+: )", r"\1", config))["applications"]
    server = ServerOptions(**application["args"])
    spec = load(f"rayjob-train-{device}")["spec"]
    program, command, *arguments = shlex.split(spec["entrypoint"])
    parser = Parser()
    train.add_arguments(parser)
    job = TrainOptions(**given_options(parser.parse_args(arguments), TrainOptions))
    assert (program, command) == ("outrider", "train") and server.allow_runtime_lora_updating
    assert (job.model, job.draft_model) == (server.model, server.speculation.model)
    assert job.answers == server.record_answers and job.lora.startswith(f"{server.lora_root}/")
    assert job.server_url == f"http://{service['metadata']['name']}-serve-svc:8000"
    [head] = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    limits = head["resources"]["limits"]
    assert (spec["entrypointNumCpus"], spec.get("entrypointNumGpus")) == (limits["cpu"], limits.get("nvidia.com/gpu"))
    assert "OUTRIDER_API_KEY" in [variable["name"] for variable in head["env"]]


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("gpu")])
def test_tritons_cache_lies_on_a_volume(name):
    spec = load(name)["spec"]
    cluster = spec.get("rayClusterConfig") or spec.get("rayClusterSpec") or spec
    [worker] = cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    [folder] = [variable["value"] for variable in worker["env"] if variable["name"] == "TRITON_CACHE_DIR"]
    assert any(Path(folder).is_relative_to(mount["mountPath"]) for mount in worker["volumeMounts"])
