"""The commands of the Dockerfiles and of the Kubernetes example, run without a container engine."""

import subprocess
from importlib.metadata import version

import pytest

from adjudge.server.config import ServerConfig
from tests.server.process import HOST, Server
from tests.shipping import dockerfile
from tests.shipping.environments import Environment, check_server
from tests.support import recorded
from tests.support.native import ROOT

pytestmark = pytest.mark.xdist_group("wheel")

REQUEST = recorded.requests("tickets-250")[0]


def container_variables(image, environment, cache):
    own = {name: value.replace("/cache", str(cache)) for name, value in image.variables("ENV").items()}
    return environment.variables | own


def start(image, variables, *arguments):
    """The later `--host` wins, so that the server stays on loopback."""
    return Server(*arguments, "--host", HOST, command=image.command("ENTRYPOINT"), env=variables)


def is_healthy(image, variables, port):
    command = [word.replace(image.one("EXPOSE"), str(port)) for word in image.command("HEALTHCHECK")]
    return subprocess.run(command, env=variables, capture_output=True).returncode == 0


def check_life(image, variables, tiny, *arguments):
    with start(image, variables, tiny, "--decimals", 12, *arguments) as server:
        assert is_healthy(image, variables, server.port)
        check_server(server, tiny)
        server.process.terminate()
        assert server.process.wait(300) == 0
        assert not is_healthy(image, variables, server.port)


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.cuda"])
def test_an_image_runs_as_a_user_who_owns_the_cache_volume(name):
    builder, image = dockerfile.stages(name)
    assert builder == dockerfile.stages("Dockerfile")[0]  # which is the one that tests run
    user = int(image.one("USER"))  # Kubernetes can tell only from a number that it is not root
    assert user > 0 and f"--owner {user} {image.one('VOLUME')}" in image.all("RUN")[-1]
    assert image.variables("ENV")["HOME"] == image.one("VOLUME") == "/cache"
    assert int(image.one("EXPOSE")) == ServerConfig.port


@pytest.mark.full
def test_the_cpu_image_starts_answers_and_stops(base_install, tiny, tmp_path):
    image = dockerfile.stages("Dockerfile")[1]
    check_life(image, container_variables(image, base_install, tmp_path), tiny)


@pytest.mark.full
def test_the_kubernetes_example_fits_the_image(base_install, tiny, tmp_path):
    import yaml

    deployment, service = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod, image = deployment["spec"]["template"], dockerfile.stages("Dockerfile")[1]
    (container,) = pod["spec"]["containers"]
    ports = {port["name"]: str(port["containerPort"]) for port in container["ports"]}
    assert service["spec"]["selector"] == deployment["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert ports[service["spec"]["ports"][0]["targetPort"]] == image.one("EXPOSE")
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == image.all("VOLUME")

    variables = container_variables(image, base_install, tmp_path) | {each["name"]: "key" for each in container["env"]}
    with start(image, variables, tiny, *container["args"], "--precision", "int8") as server:
        for probe in (container[f"{name}Probe"]["httpGet"] for name in ("startup", "liveness", "readiness")):
            assert ports[probe["port"]] == image.one("EXPOSE") and server.get(probe["path"]).status == 200
        assert server.post("/v1/systemone", REQUEST).status == 401
        assert server.post("/v1/systemone", REQUEST, {"Authorization": "Bearer key"}).status == 200
    assert list(tmp_path.glob("adjudge/int8/*.weights"))  # what it keeps lands on the volume


@pytest.mark.verify
def test_the_cuda_image_installs_refuses_to_start_without_a_gpu_and_serves_from_the_cpu_if_told(wheel, tiny, tmp_path):
    """With the torch of the other tests, which is at hand."""
    image, environment = dockerfile.stages("Dockerfile.cuda")[1], Environment.create(tmp_path / "venv")
    script = f"{image.pip_script(wheel.parent)} --no-compile torch=={version('torch').partition('+')[0]}"
    environment.run("sh", "-c", script, **image.variables("ARG"))
    assert {"torch", "triton"} <= {path.name for path in environment.site.iterdir()}

    variables = container_variables(image, environment, tmp_path) | {"CUDA_VISIBLE_DEVICES": ""}
    command = [*image.command("ENTRYPOINT"), tiny, "--host", HOST, "--port", "0"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "no NVIDIA GPU is visible" in done.stderr
    check_life(image, variables, tiny, "--device", "cpu")
