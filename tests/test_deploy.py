"""Checks the KubeRay manifest against KubeRay's validation rules and Ray's autoscaler."""

import re
from pathlib import Path

import pytest
import yaml

PROJECT_ROOT = Path(__file__).parents[1]


@pytest.fixture
def manifest():
    return yaml.safe_load((PROJECT_ROOT / "deploy/raycluster.yaml").read_text())


def test_manifest_enables_token_authentication_for_the_tested_ray_version(manifest):
    (ray_version,) = re.findall(r"^ray==(.+)", (PROJECT_ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert manifest["spec"]["authOptions"] == {"mode": "token"}
    assert manifest["spec"]["rayVersion"] == ray_version


def test_autoscaler_can_scale_each_worker_group_from_zero(manifest):
    # The function with which Ray's autoscaler reads the resource from Kubernetes.
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    assert manifest["spec"]["enableInTreeAutoscaling"] is True
    manifest["metadata"]["namespace"] = "default"
    node_types = _derive_autoscaling_config_from_ray_cr(manifest)["available_node_types"]
    assert node_types["headgroup"]["resources"].get("CPU", 0) == 0
    assert node_types["gpu"]["resources"]["GPU"] == 1
    for group_name in ("cpu", "gpu"):
        assert node_types[group_name]["min_workers"] == 0 < node_types[group_name]["max_workers"]
        assert node_types[group_name]["resources"]["CPU"] > 0
