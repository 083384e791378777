"""Running `hub_client.py` against the mock hub."""

import json
import os
import subprocess
import sys
from pathlib import Path


class User:
    """Someone with an empty home folder, whose variables point both libraries at the mock."""

    def __init__(self, home, hub, modelscope):
        self.home, self.stderr = home, ""
        self.hub_name = "ModelScope" if modelscope else "Hugging Face"
        self.token_variable = "MODELSCOPE_API_TOKEN" if modelscope else "HF_TOKEN"
        self.endpoint_variable = "MODELSCOPE_ENDPOINT" if modelscope else "HF_ENDPOINT"
        self.variables = {
            **{name: os.environ[name] for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ},
            "HOME": str(home),
            "HF_ENDPOINT": hub.url,
            "MODELSCOPE_ENDPOINT": hub.url,
            "ADJUDGE_USE_MODELSCOPE": str(int(modelscope)),
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # or the library asks which cloud region it is in
            "MODELSCOPE_REPO_TREE_PAGE_MAX_ATTEMPTS": "1",
            "MODELSCOPE_API_MAX_RETRIES": "1",
        }

    def run(self, action, *sources, **variables):
        command = [sys.executable, "-P", Path(__file__).with_name("hub_client.py"), action, *sources]
        environment = self.variables | variables
        done = subprocess.run(command, env=environment, cwd=self.home, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        self.stderr = done.stderr
        return json.loads(done.stdout)  # fails if anything else was printed there

    def error(self, action, source, **variables):
        (line,) = self.run(action, source, **variables)
        assert isinstance(line, str) and "\n" not in line and "Traceback" not in self.stderr
        return line
