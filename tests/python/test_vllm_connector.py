"""`weft.vllm` without vLLM, and on a stand-in with the names that it builds on. `./run vllm` tests the real engine."""

import importlib.util
import json
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

TRANSFER = "vllm/distributed/kv_transfer/kv_connector"
STAND_IN = {
    "vllm/__init__.py": '__version__ = "0.0.7"',
    "vllm/envs.py": 'VLLM_NIXL_SIDE_CHANNEL_HOST = "localhost"',
    "vllm/platforms.py": """
        class current_platform:
            is_cpu = lambda: True
    """,
    f"{TRANSFER}/factory.py": """
        class KVConnectorFactory:
            register_connector = lambda *names: None
    """,
    f"{TRANSFER}/v1/nixl/base_worker.py": """
        NixlWrapper = nixl_agent_config = nixlRemoteDisconnectError = None  # As where NIXL is not installed.

        class Worker:
            def __init__(self):
                self.nixl_wrapper = NixlWrapper("worker", nixl_agent_config(num_threads=4, capture_telemetry=True))
    """,
    f"{TRANSFER}/v1/nixl/connector.py": """
        from .base_worker import Worker

        class NixlPullConnector:
            def __init__(self, vllm_config, role, kv_cache_config):
                self.connector_worker = Worker()

            def register_kv_caches(self, kv_caches):
                self.registered = self.connector_worker.nixl_wrapper.register_memory(list(kv_caches.values()))

        class NixlPushConnector(NixlPullConnector):
            pass
    """,
}


def install(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


def import_error(run, setup):
    return run(f"import sys; {setup}\ntry:\n    import weft.vllm\nexcept ImportError as error:\n    print(error)")


def test_weft_imports_none_of_what_the_adapters_need(run):
    assert run("import sys, weft; print({'numpy', 'torch', 'vllm', 'nixl'} & set(sys.modules))") == "set()\n"


def test_a_missing_vllm_is_named(run):
    assert "no vLLM is installed" in import_error(run, "sys.modules.update(vllm=None, numpy=None, torch=None)")


def test_an_unsuitable_vllm_is_named_with_its_version(run, tmp_path):
    install(tmp_path, STAND_IN | {f"{TRANSFER}/v1/nixl/connector.py": "class NixlConnector: pass"})
    message = import_error(run, f"sys.path.insert(0, {str(tmp_path)!r})")
    assert "0.0.7" in message and "NixlPullConnector" in message


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_the_worker_gets_an_agent_of_weft_and_a_cache_that_peers_can_map(run, tmp_path):
    program = """
        import sys
        from pathlib import Path
        from types import SimpleNamespace as Config
        sys.path.insert(0, sys.argv[1])
        import pytest, torch, weft, weft.nixl, weft.vllm
        from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

        def connector(name="NixlConnector", context_width=1, **extra):
            transfer = Config(kv_connector=name, kv_connector_extra_config=extra, get_from_extra_config=extra.get)
            parallel = Config(decode_context_parallel_size=context_width)
            config = Config(kv_transfer_config=transfer, parallel_config=parallel)
            return getattr(weft.vllm, name)(config, "worker", None)

        def is_shared(tensor):
            for line in Path("/proc/self/maps").read_text().splitlines():
                start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
                if start <= tensor.data_ptr() < end:
                    return "memfd" in line

        made = connector(weft_paths=3)
        agent = made.connector_worker.nixl_wrapper
        assert agent.weft_worker.context.settings()["WEFT_PATHS"].value == "3"
        assert weft.Context().import_metadata(agent.get_agent_metadata()).address.startswith("127.0.0.1:")
        assert base_worker.NixlWrapper is None and base_worker.nixl_agent_config is None
        assert isinstance(weft.nixl.nixlRemoteDisconnectError(), base_worker.nixlRemoteDisconnectError)

        cache, used = torch.zeros(2, 1 << 16), torch.ones(1 << 16)
        made.register_kv_caches({"first": cache[0], "second": cache[1], "used": used})
        assert is_shared(cache) and not is_shared(used) and used.all() and not cache.any()
        cache[0] = 7
        first, second = (agent.get_xfer_descs([made.registered.trim()[layer]], "DRAM") for layer in (0, 1))
        handle = agent.initialize_xfer("WRITE", first, second, "worker")
        agent.transfer(handle)
        agent.weft_wait(handle, 60)
        assert agent.check_xfer_state(handle) == "DONE" and (cache == 7).all()

        assert isinstance(connector("NixlPushConnector").connector_worker.nixl_wrapper, weft.nixl.nixl_agent)
        with pytest.raises(ValueError, match="NixlPushConnector"):
            connector(transfer_mode="push")
        with pytest.raises(ValueError, match="NixlConnector"):
            connector("WeftConnector", context_width=2)
    """
    run(program, str(install(tmp_path, STAND_IN)))


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_the_readmes_command_names_the_connector(run, tmp_path):
    """vLLM takes the class of that name from that module."""
    text = (Path(__file__).parents[2] / "README.md").read_text()
    config = json.loads(re.search(r"--kv-transfer-config \\\n *'(.*)'", text)[1])
    module, name = config["kv_connector_module_path"], config["kv_connector"]
    program = f"import {module}; print({module}.{name}.__name__)"
    path = os.pathsep.join([str(install(tmp_path, STAND_IN)), *sys.path])
    assert run(program, PYTHONPATH=path) == "WeftConnector\n" and config["kv_role"] == "kv_producer"
