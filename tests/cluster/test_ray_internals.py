"""Ray's private names are used in one file, and the installed Ray still has each of them.

These tests need no running Ray. test_connection.py and the server's tests check what the names do.
"""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
import ray

ROOT = Path(__file__).parents[2]
INTERNALS = "cluster/ray_internals.py"

# Each private name, with the arguments that it is called with. A constant has None.
PRIVATE_NAMES = {
    "ray._private.auto_init_hook:enable_auto_connect": None,
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": None,
    "ray._private.node:Node.dead_processes": (["self"], {}),
    "ray._private.node:Node.live_processes": (["self"], {}),
    "ray._private.node:Node.get_logs_dir_path": (["self"], {}),
    "ray._private.worker:_global_node": None,
    "ray._private.worker:global_worker.mode": None,
    "ray._private.ray_logging:global_worker_stdstream_dispatcher.handlers": None,
    "ray.serve._private.controller:ServeController.get_proxies": (["self"], {}),
    "ray.serve._private.controller:ServeController.get_serve_instance_details": (["self"], {}),
    "ray._private.utils:read_ray_address": ([], {}),
    "ray._raylet:AuthenticationTokenLoader.instance": ([], {}),
    "ray._raylet:AuthenticationTokenLoader.reset_cache": (["self"], {}),
    "ray.experimental.internal_kv:internal_kv_get_gcs_client": ([], {}),
    "ray._raylet:InnerGcsClient.internal_kv_get": (["self", "key", b""], {"timeout": 1}),
    "ray._raylet:InnerGcsClient.internal_kv_multi_get": (["self", ["key"], b""], {"timeout": 1}),
    "ray._raylet:InnerGcsClient.internal_kv_put": (["self", "key", "value", True, b""], {"timeout": 1}),
    "ray._raylet:InnerGcsClient.internal_kv_del": (["self", "key", False, b""], {"timeout": 1}),
    "ray._raylet:InnerGcsClient.internal_kv_keys": (["self", "prefix", b""], {"timeout": 1}),
}


@pytest.mark.parametrize(("name", "call"), PRIVATE_NAMES.items(), ids=PRIVATE_NAMES)
def test_ray_still_has_the_private_name(name, call):
    try:
        found = pkgutil.resolve_name(name)
        if call is not None:
            arguments, keywords = call
            inspect.signature(found).bind(*arguments, **keywords)
    except (ImportError, AttributeError, TypeError) as error:
        pytest.fail(f"Ray {ray.__version__} has moved or changed {name} ({error}). Update {INTERNALS}.", pytrace=False)


def dotted_names(node):
    """Returns the names that an import, an attribute or the keywords of a call spell out."""
    match node:
        case ast.Import():
            return [alias.name for alias in node.names]
        case ast.ImportFrom(level=0):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        case ast.Attribute():
            return [ast.unparse(node)]
        case ast.Call(func=ast.Attribute()):
            return [f"{ast.unparse(node.func)}.{keyword.arg}" for keyword in node.keywords]
    return []


def uses_private_name(source):
    for node in ast.walk(ast.parse(source)):
        for name in dotted_names(node):
            package, *parts = name.split(".")
            is_private = any(part == "experimental" or (part[:1] == "_" and part[-2:] != "__") for part in parts)
            if package in ("ray", "serve") and is_private:
                return True
    return False


def test_no_other_file_uses_a_private_name_of_rays():
    files = [path for init in ROOT.glob("*/__init__.py") for path in init.parent.rglob("*.py")]
    sources = {
        path.relative_to(ROOT).as_posix(): path.read_text() for path in files if ROOT / "tests" not in path.parents
    }
    importers = {name: text for name, text in sources.items() if "import ray" in text or "from ray" in text}
    assert [name for name, text in importers.items() if uses_private_name(text)] == [INTERNALS]
